package com.chaquo.python;

public class PyObject {
    public native PyObject callAttr(String name, Object... arguments);

    public native boolean toBoolean();
}
