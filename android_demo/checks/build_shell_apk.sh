#!/usr/bin/env bash
# Usage: build_shell_apk.sh [WORK_FOLDER]
# Builds, signs and checks the app's own code and resources with Debian's tools.
# The APK holds neither Chaquopy nor Python, so it cannot chat.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(realpath -m "${1:-$here/../build/shell}")
main=$here/../app/src/main
# shellcheck source=android_demo/checks/debian.sh
. "$here/debian.sh"

# Debian 12 dropped both.
unpack_debian "$work/debian" bullseye amd64 download libandroid-23-java dalvik-exchange
android=$work/debian/root/usr/lib/android-sdk/platforms/android-23/android.jar
dx=$work/debian/root/usr/share/java/com.android.dx.jar
rm -rf "$work/out"
mkdir -p "$work/out"/{generated,chaquopy,classes}
cd "$work/out"

setting() { sed -n "s/^ *$1 = \"\?\([^\"]*\)\"\?$/\1/p" "$here/../app/build.gradle.kts"; }
package=$(setting namespace)
sed "s/<manifest /<manifest package=\"$package\" /" "$main/AndroidManifest.xml" >AndroidManifest.xml
aapt package -m -J generated -M AndroidManifest.xml -S "$main/res" -F unaligned.apk \
  -I /usr/share/android-framework-res/framework-res.apk \
  --min-sdk-version "$(setting minSdk)" --target-sdk-version "$(setting targetSdk)"

compile=(javac -source 8 -target 8 -bootclasspath "$android" -encoding UTF-8)
"${compile[@]}" -d chaquopy "$here"/chaquopy_api/*.java
mapfile -t sources < <(find "$main/java" generated -name '*.java')
"${compile[@]}" -Xlint:all,-options,-classfile -Werror -cp chaquopy -d classes "${sources[@]}"
java -cp "$dx" com.android.dx.command.Main --dex --min-sdk-version=24 --output=classes.dex classes
aapt add unaligned.apk classes.dex >/dev/null

zipalign 4 unaligned.apk shell.apk
keytool -genkeypair -keystore throwaway.p12 -storepass throwaway -keyalg RSA -dname CN=check \
  2>/dev/null
apksigner sign --ks throwaway.p12 --ks-pass pass:throwaway shell.apk
apksigner verify shell.apk
zipalign -c 4 shell.apk

aapt dump badging shell.apk >badging.txt
grep "launchable-activity: name='$package.ChatActivity'" badging.txt
if grep uses-permission badging.txt; then
  echo "The app should need no permission." >&2
  exit 1
fi
sed -n 's/.*android:name="\.\([A-Za-z]*\)".*/\1/p' AndroidManifest.xml | while read -r class; do
  grep -aq "L${package//.//}/$class;" classes.dex || { echo "$class is missing" >&2; exit 1; }
done
echo "Built and checked $PWD/shell.apk"
