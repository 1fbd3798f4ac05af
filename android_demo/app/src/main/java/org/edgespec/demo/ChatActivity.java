package org.edgespec.demo;

import android.app.Activity;
import android.app.ActivityManager;
import android.content.Intent;
import android.net.Uri;
import android.os.Bundle;
import android.os.ParcelFileDescriptor;
import android.view.View;
import android.widget.ScrollView;
import android.widget.Switch;
import android.widget.TextView;
import java.io.FileNotFoundException;

/** The one screen. Each button is a method of the bridge. */
public final class ChatActivity extends Activity implements Phone, View.OnClickListener {
    private static final int PICK_BUNDLE = 1;
    private static final int PICK_GGUF = 2;
    private static final int[] ACTIONS = {
        R.id.import_bundle, R.id.import_gguf, R.id.new_chat, R.id.compare, R.id.report, R.id.send
    };

    private Bridge bridge;
    private Transcript transcript;
    private volatile PickedFolder picked;
    private volatile Uri pickedFile;
    private int pendingCalls;

    @Override
    protected void onCreate(Bundle state) {
        super.onCreate(state);
        setContentView(R.layout.chat);
        for (int id : ACTIONS) findViewById(id).setOnClickListener(this);
        findViewById(R.id.stop).setOnClickListener(this);
        findViewById(R.id.chat).setSaveEnabled(false);  // a new bridge has a new conversation
        transcript = new Transcript(label(R.id.chat), (ScrollView) findViewById(R.id.scroll));
        bridge = new Bridge(this, this);
        call("start");
    }

    @Override
    protected void onDestroy() {
        bridge.stop();
        call("close");
        super.onDestroy();
    }

    @Override
    public void onClick(View button) {
        int id = button.getId();
        if (id == R.id.send) send();
        else if (id == R.id.stop) bridge.stop();
        else if (id == R.id.new_chat) call("new_chat");
        else if (id == R.id.compare) call("compare");
        else if (id == R.id.report) call("write_report");
        else if (id == R.id.import_gguf) pickFile();
        else startActivityForResult(new Intent(Intent.ACTION_OPEN_DOCUMENT_TREE), PICK_BUNDLE);
    }

    @Override
    protected void onActivityResult(int request, int result, Intent answer) {
        if (result != RESULT_OK || answer == null) return;
        if (request == PICK_BUNDLE) {
            picked = new PickedFolder(getContentResolver(), answer.getData());
            call("import_bundle");
        } else if (request == PICK_GGUF) {
            pickedFile = answer.getData();
            call("import_gguf");
        }
    }

    @Override
    public long freeMemory() {
        ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
        getSystemService(ActivityManager.class).getMemoryInfo(memory);
        return memory.availMem - memory.threshold;
    }

    @Override
    public int openPicked(String name) {
        return picked.open(name);
    }

    @Override
    public int openPickedFile() {
        try {
            ParcelFileDescriptor opened = getContentResolver().openFileDescriptor(pickedFile, "r");
            return opened == null ? -1 : opened.detachFd();
        } catch (FileNotFoundException | SecurityException error) {
            return -1;
        }
    }

    @Override
    public void appendChat(String text) {
        append(text, false);
    }

    @Override
    public void appendThought(String text) {
        append(text, true);
    }

    @Override
    public void showSpeed(String text) {
        show(R.id.speed, text);
    }

    @Override
    public void showStatus(String text) {
        show(R.id.status, text);
    }

    private void pickFile() {
        Intent pick = new Intent(Intent.ACTION_OPEN_DOCUMENT)
                .addCategory(Intent.CATEGORY_OPENABLE)
                .setType("*/*");  // GGUF has no media type
        startActivityForResult(pick, PICK_GGUF);
    }

    private void send() {
        String text = label(R.id.message).getText().toString().trim();
        if (text.isEmpty()) return;
        label(R.id.message).setText("");
        appendChat("\n\n> " + text + "\n\n");
        call("send", text, isOn(R.id.speculate), isOn(R.id.think));
    }

    private void call(final String method, Object... arguments) {
        countCalls(1);
        bridge.call(new Bridge.Outcome() {
            @Override
            public void finished(final boolean succeeded) {
                runOnUiThread(new Runnable() {
                    @Override
                    public void run() {
                        countCalls(-1);
                        if (succeeded && !isDestroyed()) followUp(method);
                    }
                });
            }
        }, method, arguments);
    }

    private void followUp(String method) {
        if (method.equals("new_chat") || method.startsWith("import_")) {
            transcript.clear();
        } else if (method.equals("write_report")) {
            Intent share = new Intent(Intent.ACTION_SEND)
                    .setType(ReportProvider.TYPE)
                    .putExtra(Intent.EXTRA_STREAM, ReportProvider.URI)
                    .addFlags(Intent.FLAG_GRANT_READ_URI_PERMISSION);
            startActivity(Intent.createChooser(share, getString(R.string.share_report)));
        }
    }

    private void countCalls(int change) {
        pendingCalls += change;
        boolean busy = pendingCalls > 0;
        for (int id : ACTIONS) findViewById(id).setEnabled(!busy);
        findViewById(R.id.stop).setEnabled(busy);
        findViewById(R.id.scroll).setKeepScreenOn(busy);  // a sleeping phone slows its cores
    }

    private void append(final String text, final boolean isThought) {
        runOnUiThread(new Runnable() {
            @Override
            public void run() {
                transcript.append(text, isThought);
            }
        });
    }

    private void show(final int id, final String text) {
        runOnUiThread(new Runnable() {
            @Override
            public void run() {
                label(id).setText(text);
            }
        });
    }

    private boolean isOn(int id) {
        return ((Switch) findViewById(id)).isChecked();
    }

    private TextView label(int id) {
        return (TextView) findViewById(id);
    }
}
