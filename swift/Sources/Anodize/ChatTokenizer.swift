import Foundation

/// The content of Hugging Face's two files, which a `.pte` holds.
public struct TokenizerFiles: Sendable {
  /// tokenizer.json
  public let tokenizer: Data
  /// tokenizer_config.json, with the chat template
  public let config: Data

  public init(tokenizer: Data, config: Data) {
    self.tokenizer = tokenizer
    self.config = config
  }
}

/// A tokenizer and a template engine. The product AnodizeTransformers has one.
///
/// An implementation need not defend against control tokens in a user's text. `Chat` does that.
public protocol ChatTokenizer: Sendable {
  init(_ files: TokenizerFiles) throws

  /// Applies the chat template to each message's `fields`. `arguments` are its other variables,
  /// `add_generation_prompt` among them.
  func render(_ messages: [Message], arguments: [String: any Sendable]) throws -> String

  /// Control tokens in `text` become their ids. `addsSpecialTokens` asks for an opening BOS, if the
  /// tokenizer has one.
  func encode(_ text: String, addsSpecialTokens: Bool) -> [Int32]

  /// Keeps special tokens, and gives U+FFFD for bytes that complete no character.
  func decode(_ tokens: [Int32]) -> String
}
