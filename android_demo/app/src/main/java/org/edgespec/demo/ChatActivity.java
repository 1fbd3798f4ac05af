package org.edgespec.demo;

import android.app.Activity;
import android.app.ActivityManager;
import android.content.Intent;
import android.os.Bundle;
import android.view.View;
import android.widget.ScrollView;
import android.widget.Switch;
import android.widget.TextView;

/** The one screen. Each button is a method of the bridge. */
public final class ChatActivity extends Activity implements Phone, View.OnClickListener {
    private static final int PICK_BUNDLE = 1;
    private static final int[] ACTIONS = {
        R.id.import_bundle, R.id.new_chat, R.id.compare, R.id.report, R.id.send
    };

    private Bridge bridge;
    private volatile PickedFolder picked;
    private int pendingCalls;

    @Override
    protected void onCreate(Bundle state) {
        super.onCreate(state);
        setContentView(R.layout.chat);
        for (int id : ACTIONS) findViewById(id).setOnClickListener(this);
        findViewById(R.id.stop).setOnClickListener(this);
        findViewById(R.id.chat).setSaveEnabled(false);  // a new bridge has a new conversation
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
        else startActivityForResult(new Intent(Intent.ACTION_OPEN_DOCUMENT_TREE), PICK_BUNDLE);
    }

    @Override
    protected void onActivityResult(int request, int result, Intent answer) {
        if (request != PICK_BUNDLE || result != RESULT_OK || answer == null) return;
        picked = new PickedFolder(getContentResolver(), answer.getData());
        call("import_bundle");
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
    public void appendChat(final String text) {
        runOnUiThread(new Runnable() {
            @Override
            public void run() {
                TextView chat = label(R.id.chat);
                chat.append(text);
                ((ScrollView) findViewById(R.id.scroll)).smoothScrollTo(0, chat.getBottom());
            }
        });
    }

    @Override
    public void showSpeed(String text) {
        show(R.id.speed, text);
    }

    @Override
    public void showStatus(String text) {
        show(R.id.status, text);
    }

    private void send() {
        String text = label(R.id.message).getText().toString().trim();
        if (text.isEmpty()) return;
        label(R.id.message).setText("");
        appendChat("\n\n> " + text + "\n\n");
        call("send", text, ((Switch) findViewById(R.id.speculate)).isChecked());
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
        if (method.equals("new_chat") || method.equals("import_bundle")) {
            label(R.id.chat).setText("");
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

    private void show(final int id, final String text) {
        runOnUiThread(new Runnable() {
            @Override
            public void run() {
                label(id).setText(text);
            }
        });
    }

    private TextView label(int id) {
        return (TextView) findViewById(id);
    }
}
