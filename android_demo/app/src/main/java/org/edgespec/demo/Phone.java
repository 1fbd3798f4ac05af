package org.edgespec.demo;

/** What Python calls, from the worker thread. phone.py describes each method. */
public interface Phone {
    long freeMemory();

    int openPicked(String name);

    int openPickedFile();

    void appendChat(String text);

    void appendThought(String text);

    void showSpeed(String text);

    void showStatus(String text);
}
