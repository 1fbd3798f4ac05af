package com.chaquo.python;

/** This folder declares the members of Chaquopy 17 that the app calls, for javac alone. */
public class Python {
    public static class Platform {}

    public static native boolean isStarted();

    public static native void start(Platform platform);

    public static native Python getInstance();

    public native PyObject getModule(String name);
}
