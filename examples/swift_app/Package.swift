// swift-tools-version:5.9
import PackageDescription

let package = Package(
  name: "Example",
  platforms: [.macOS(.v14)],
  dependencies: [
    .package(url: "https://github.com/pytorch/executorch.git", branch: "swiftpm-1.6.0"),
    .package(name: "Anodize", path: "../../swift"),
  ],
  targets: [
    .executableTarget(
      name: "Example",
      dependencies: [
        .product(name: "executorch", package: "executorch"),
        .product(name: "Anodize", package: "Anodize"),
      ],
      path: "Sources",
      // For ExecuTorch, whose Swift API is built on Objective-C categories.
      linkerSettings: [.unsafeFlags(["-Xlinker", "-ObjC"])]
    )
  ]
)
