import Foundation

/// An image for a vision-language model, at any size. The model's file resizes it.
public struct ChatImage: Codable, Equatable, Sendable {
  public let width: Int
  public let height: Int
  /// Bytes of red, green and blue, in rows from the top with no gaps.
  public let pixels: Data

  public init(width: Int, height: Int, pixels: Data) throws(AnodizeError) {
    try Self.checkSize(width, height)
    guard pixels.count == 3 * width * height else {
      throw AnodizeError(.badArgument, "an image of \(width) by \(height) needs 3 bytes to a pixel")
    }
    (self.width, self.height, self.pixels) = (width, height, pixels)
  }

  public init(from decoder: any Decoder) throws {
    let saved = try decoder.container(keyedBy: CodingKeys.self)
    try self.init(
      width: saved.decode(Int.self, forKey: .width),
      height: saved.decode(Int.self, forKey: .height),
      pixels: saved.decode(Data.self, forKey: .pixels))
  }

  var size: AnodizeSize { AnodizeSize(width: Int32(width), height: Int32(height)) }

  private static func checkSize(_ width: Int, _ height: Int) throws(AnodizeError) {
    let sides = 1...Int(ANODIZE_IMAGE_LONGEST_SIDE)
    guard sides.contains(width), sides.contains(height) else {
      throw AnodizeError(
        .badArgument,
        "the image is \(width) by \(height) pixels, and a side can have 1 to \(sides.upperBound)")
    }
  }
}

#if canImport(ImageIO)
  import CoreGraphics
  import ImageIO

  extension ChatImage {
    /// Any file that the system reads, turned as its EXIF data says.
    public init(contentsOf url: URL) throws(AnodizeError) {
      let failure = AnodizeError(.badFile, "\(url.path) is missing, damaged, or not an image")
      guard let source = CGImageSourceCreateWithURL(url as CFURL, nil),
        let found = CGImageSourceCopyPropertiesAtIndex(source, 0, nil) as? [CFString: Any],
        let width = found[kCGImagePropertyPixelWidth] as? Int,
        let height = found[kCGImagePropertyPixelHeight] as? Int
      else { throw failure }
      try Self.checkSize(width, height)
      // A thumbnail of the full size is ImageIO's way to apply the orientation.
      let options: [CFString: Any] = [
        kCGImageSourceCreateThumbnailFromImageAlways: true,
        kCGImageSourceCreateThumbnailWithTransform: true,
        kCGImageSourceThumbnailMaxPixelSize: max(width, height),
      ]
      guard let image = CGImageSourceCreateThumbnailAtIndex(source, 0, options as CFDictionary)
      else { throw failure }
      try self.init(image)
    }

    /// In sRGB, and on white where it is transparent.
    public init(_ image: CGImage) throws(AnodizeError) {
      let (width, height) = (image.width, image.height)
      try Self.checkSize(width, height)
      guard let space = CGColorSpace(name: CGColorSpace.sRGB),
        let context = CGContext(
          data: nil, width: width, height: height, bitsPerComponent: 8, bytesPerRow: 4 * width,
          space: space, bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue),
        let drawn = context.data?.assumingMemoryBound(to: UInt8.self)
      else { throw AnodizeError(.outOfMemory, "there is no room to draw the image") }
      let whole = CGRect(x: 0, y: 0, width: width, height: height)
      context.setFillColor(gray: 1, alpha: 1)
      context.fill(whole)
      context.draw(image, in: whole)
      let pixels = withExtendedLifetime(context) {
        Data((0..<3 * width * height).lazy.map { drawn[$0 + $0 / 3] })
      }
      try self.init(width: width, height: height, pixels: pixels)
    }
  }
#endif

/// Copies of the images that a session was shown, which must stay where they are.
final class ShownImages {
  let images: [ChatImage]
  let borrowed: [AnodizeImage]

  init(_ images: [ChatImage]) {
    self.images = images
    borrowed = images.map { image in
      let copy = UnsafeMutablePointer<UInt8>.allocate(capacity: image.pixels.count)
      image.pixels.copyBytes(to: copy, count: image.pixels.count)
      return AnodizeImage(pixels: copy, size: image.size)
    }
  }

  deinit {
    for image in borrowed { image.pixels.deallocate() }
  }
}
