<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="app_name">edgespec</string>
    <string name="import_bundle">Import a bundle</string>
    <string name="import_gguf">Import GGUF</string>
    <string name="new_chat">New</string>
    <string name="compare">Compare</string>
    <string name="report">Report</string>
    <string name="speculate">Speculation</string>
    <string name="think">Thinking</string>
    <string name="message">Message</string>
    <string name="send">Send</string>
    <string name="stop">Stop</string>
    <string name="share_report">Share the report</string>
    <string name="starting">Starting</string>
    <string name="failed">Python failed: %1$s</string>
</resources>
