plugins {
    id("com.android.application")
    id("com.chaquo.python")
}

val staged = rootProject.file("build/ndk/python")

android {
    namespace = "org.edgespec.demo"
    compileSdk = 36
    defaultConfig {
        applicationId = "org.edgespec.demo"
        minSdk = 24
        targetSdk = 36
        versionCode = 1
        versionName = "0.1.0"
        ndk { abiFilters += "arm64-v8a" }
    }
}

chaquopy {
    defaultConfig {
        version = "3.13"
        pip {
            // Chaquopy's default index has only numpy 1 for this Python.
            options("--extra-index-url", "https://chaquo.com/pypi-upstream/")
            install("numpy>=2.0")
            install("jinja2>=3.1.6")
            install("rich>=13")
            install("pygal>=3.0.5")
        }
    }
    sourceSets { getByName("main") { srcDir(staged) } }
}

tasks.named("preBuild") {
    val extension = staged.resolve("edgespec/_native.so")
    doFirst { check(extension.exists()) { "Run extension/build_with_ndk.sh first." } }
}
