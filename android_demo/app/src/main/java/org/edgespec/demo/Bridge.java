package org.edgespec.demo;

import android.content.Context;
import com.chaquo.python.PyObject;
import com.chaquo.python.Python;
import com.chaquo.python.android.AndroidPlatform;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;

/** Runs the methods of bridge.py, one at a time and off the interface's thread. */
final class Bridge {
    interface Outcome {
        void finished(boolean succeeded);
    }

    // Shared, so that an old activity's model is closed before a new one's is loaded.
    private static final Executor WORKER = Executors.newSingleThreadExecutor();

    private final Context context;
    private final Phone phone;
    private volatile PyObject python;

    Bridge(Context context, Phone phone) {
        this.context = context.getApplicationContext();
        this.phone = phone;
    }

    void call(final Outcome outcome, final String method, final Object... arguments) {
        WORKER.execute(new Runnable() {
            @Override
            public void run() {
                boolean succeeded = false;
                try {
                    PyObject result = started().callAttr(method, arguments);
                    succeeded = result == null || result.toBoolean();
                } catch (RuntimeException | LinkageError | OutOfMemoryError error) {
                    phone.showStatus(context.getString(R.string.failed, error));
                }
                outcome.finished(succeeded);
            }
        });
    }

    void stop() {
        if (python != null) python.callAttr("stop");
    }

    private PyObject started() {
        if (python == null) {
            if (!Python.isStarted()) Python.start(new AndroidPlatform(context));
            PyObject module = Python.getInstance().getModule("edgespec_app.bridge");
            python = module.callAttr("Bridge", context.getFilesDir().getPath(), phone);
        }
        return python;
    }
}
