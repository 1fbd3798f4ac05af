package org.edgespec.demo;

import android.content.ContentResolver;
import android.database.Cursor;
import android.net.Uri;
import android.os.ParcelFileDescriptor;
import android.provider.DocumentsContract;
import android.provider.DocumentsContract.Document;
import java.io.FileNotFoundException;

/** A folder from the system's picker, whose files have no paths that Python could open. */
final class PickedFolder {
    private static final String[] COLUMNS = {
        Document.COLUMN_DOCUMENT_ID, Document.COLUMN_DISPLAY_NAME
    };

    private final ContentResolver resolver;
    private final Uri tree;

    PickedFolder(ContentResolver resolver, Uri tree) {
        this.resolver = resolver;
        this.tree = tree;
    }

    /** A descriptor that the caller must close, or -1. */
    int open(String path) {
        try {
            String id = DocumentsContract.getTreeDocumentId(tree);
            for (String name : path.split("/")) id = child(id, name);
            Uri file = DocumentsContract.buildDocumentUriUsingTree(tree, id);
            ParcelFileDescriptor opened = resolver.openFileDescriptor(file, "r");
            return opened == null ? -1 : opened.detachFd();
        } catch (FileNotFoundException | SecurityException | IllegalArgumentException error) {
            return -1;
        }
    }

    private String child(String parent, String name) throws FileNotFoundException {
        Uri children = DocumentsContract.buildChildDocumentsUriUsingTree(tree, parent);
        try (Cursor rows = resolver.query(children, COLUMNS, null, null, null)) {
            while (rows != null && rows.moveToNext()) {
                if (name.equals(rows.getString(1))) return rows.getString(0);
            }
        }
        throw new FileNotFoundException(name);
    }
}
