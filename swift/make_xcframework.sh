#!/bin/sh
# Puts the three presets' static libraries into the Swift package. `make apple` runs it on a Mac.
#
# The header is in the package's own target: in Xcode, the module maps of two xcframeworks collide.
set -eu
cd "$(dirname "$0")"
rm -rf AnodizeRuntime.xcframework
xcodebuild -create-xcframework \
  -library ../build/apple/macos/lib/libanodize.a \
  -library ../build/apple/ios/lib/libanodize.a \
  -library ../build/apple/ios-simulator/lib/libanodize.a \
  -output AnodizeRuntime.xcframework
