import Foundation

/// How a model's prompts show images. backend/anodize/llm/images.py describes the stored fields.
struct ImageText: Sendable {
  private struct Stored: Decodable {
    let placeholder: String
    let token: String
    let layouts: [String: [String]]
    let needsParts: Bool
  }

  private struct Config: Decodable {
    let images: Stored?
  }

  private let stored: Stored
  private let rule: [UInt8]

  var placeholder: String { stored.placeholder }
  var token: String { stored.token }
  var needsParts: Bool { stored.needsParts }

  /// nil for a model that takes no images.
  init?(_ files: TokenizerFiles, rule: [UInt8]?) throws {
    let decoder = JSONDecoder()
    decoder.keyDecodingStrategy = .convertFromSnakeCase
    guard let rule, let stored = try decoder.decode(Config.self, from: files.config).images else {
      return nil
    }
    (self.stored, self.rule) = (stored, rule)
  }

  /// With the images in place of the first placeholders, and how many placeholders there were.
  func expand(_ text: String, _ images: [ChatImage]) throws(AnodizeError) -> (String, found: Int) {
    // As bytes, since Swift's own search would miss one that a combining accent follows.
    let pieces = Array(text.utf8).split(
      separator: Array(placeholder.utf8), omittingEmptySubsequences: false)
    var expanded = ""
    for (index, piece) in pieces.enumerated() {
      if index > 0 {
        expanded += index <= images.count ? try self.text(of: images[index - 1]) : placeholder
      }
      expanded += String(decoding: piece, as: UTF8.self)
    }
    return (expanded, pieces.count - 1)
  }

  private func text(of image: ChatImage) throws(AnodizeError) -> String {
    var plan = AnodizeImagePlan()
    try check(anodize_image_plan(rule, rule.count, image.size, &plan))
    let grid = "\(plan.rows)x\(plan.columns)"
    guard let layout = stored.layouts[grid] else {
      throw AnodizeError(.badArgument, "the model has no prompt for an image of \(grid) tiles")
    }
    let tiles = Array(repeating: plan.tile_tokens, count: Int(plan.rows * plan.columns))
    return zip(layout, tiles + [plan.whole_tokens, 0])
      .map { $0 + String(repeating: token, count: Int($1)) }.joined()
  }
}
