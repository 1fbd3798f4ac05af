package org.edgespec.demo;

import android.graphics.Color;
import android.graphics.Typeface;
import android.text.SpannableString;
import android.text.Spanned;
import android.text.style.ForegroundColorSpan;
import android.text.style.StyleSpan;
import android.widget.ScrollView;
import android.widget.TextView;

/** The chat's text, in which a thought is a grey, slanted paragraph of its own. */
final class Transcript {
    private final TextView view;
    private final ScrollView scroll;
    private boolean inThought;

    Transcript(TextView view, ScrollView scroll) {
        this.view = view;
        this.scroll = scroll;
    }

    void append(String text, boolean isThought) {
        if (inThought && !isThought && !text.startsWith("\n")) view.append("\n\n");
        inThought = isThought;
        view.append(isThought ? muted(text) : text);
        scroll.smoothScrollTo(0, view.getBottom());
    }

    void clear() {
        view.setText("");
        inThought = false;
    }

    private static CharSequence muted(String text) {
        SpannableString styled = new SpannableString(text);
        Object[] styles = {new ForegroundColorSpan(Color.GRAY), new StyleSpan(Typeface.ITALIC)};
        for (Object style : styles) {
            styled.setSpan(style, 0, text.length(), Spanned.SPAN_EXCLUSIVE_EXCLUSIVE);
        }
        return styled;
    }
}
