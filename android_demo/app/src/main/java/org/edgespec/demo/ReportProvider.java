package org.edgespec.demo;

import android.content.ContentProvider;
import android.content.ContentValues;
import android.database.Cursor;
import android.database.MatrixCursor;
import android.net.Uri;
import android.os.ParcelFileDescriptor;
import android.provider.OpenableColumns;
import java.io.File;
import java.io.FileNotFoundException;

/** Lets the app that the user shares with read the report, and no other file. */
public final class ReportProvider extends ContentProvider {
    static final String NAME = "edgespec-report.html";
    static final String TYPE = "text/html";
    static final Uri URI = Uri.parse("content://org.edgespec.demo.report/" + NAME);

    @Override
    public boolean onCreate() {
        return true;
    }

    @Override
    public String getType(Uri uri) {
        return TYPE;
    }

    @Override
    public ParcelFileDescriptor openFile(Uri uri, String mode) throws FileNotFoundException {
        return ParcelFileDescriptor.open(report(), ParcelFileDescriptor.MODE_READ_ONLY);
    }

    @Override
    public Cursor query(Uri uri, String[] columns, String where, String[] values, String order) {
        String[] known = {OpenableColumns.DISPLAY_NAME, OpenableColumns.SIZE};
        MatrixCursor rows = new MatrixCursor(columns == null ? known : columns);
        rows.newRow().add(known[0], NAME).add(known[1], report().length());
        return rows;
    }

    @Override
    public Uri insert(Uri uri, ContentValues row) {
        throw new UnsupportedOperationException("the report is read-only");
    }

    @Override
    public int update(Uri uri, ContentValues row, String where, String[] values) {
        throw new UnsupportedOperationException("the report is read-only");
    }

    @Override
    public int delete(Uri uri, String where, String[] values) {
        throw new UnsupportedOperationException("the report is read-only");
    }

    private File report() {
        return new File(getContext().getFilesDir(), NAME);
    }
}
