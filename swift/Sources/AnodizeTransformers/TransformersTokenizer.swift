@_exported import Anodize
import Foundation
import Hub
import Jinja
import Tokenizers

/// Hugging Face's tokenizers and template engine for Swift.
public struct TransformersTokenizer: ChatTokenizer {
  private let tokenizer: PreTrainedTokenizer
  private let template: Template?
  /// The variables that every template may read, such as `bos_token`.
  private let specialTokens: [String: Value]

  public init(_ files: TokenizerFiles) throws {
    let definition = try Self.parse(files.tokenizer)
    var config = try Self.parse(files.config).dictionary(or: [:])
    // The library picks its algorithm by this name, and takes all else from tokenizer.json.
    switch definition["model"]["type"].string() {
    case "BPE": config["tokenizer_class"] = "PreTrainedTokenizer"
    case "Unigram": config["tokenizer_class"] = "T5Tokenizer"
    case "WordPiece":
      config["tokenizer_class"] = "BertTokenizer"
      // Where the model wants lower case, tokenizer.json has a step for that.
      config["do_lower_case"] = false
    case let other:
      throw AnodizeError(.tokenizer, "a \(other ?? "nameless") tokenizer is not supported")
    }
    config["clean_up_tokenization_spaces"] = false
    tokenizer = try PreTrainedTokenizer(tokenizerConfig: Config(config), tokenizerData: definition)

    let templates = config["chat_template"]
    let named = templates?.array()?.first { $0["name"].string() == "default" }?["template"]
    template = try (named ?? templates)?.string().map {
      try Template($0, with: .init(lstripBlocks: true, trimBlocks: true))
    }
    specialTokens = config.reduce(into: [:]) { tokens, entry in
      if entry.key.string.hasSuffix("_token"), let text = entry.value.string() {
        tokens[entry.key.string] = .string(text)
      }
    }
  }

  public func render(_ messages: [Anodize.Message], arguments: [String: any Sendable]) throws
    -> String
  {
    guard let template else { throw AnodizeError(.tokenizer, "the model has no default template") }
    var context = try specialTokens.merging(arguments.mapValues { try Value(any: $0) }) { $1 }
    context["messages"] = try Value(any: messages.map(\.fields))
    return try template.render(context)
  }

  public func encode(_ text: String, addsSpecialTokens: Bool) -> [Int32] {
    tokenizer.encode(text: text, addSpecialTokens: addsSpecialTokens).map(Int32.init)
  }

  public func decode(_ tokens: [Int32]) -> String {
    let ids = tokens.map(Int.init)
    // The library drops the bytes at a text's end, such as an emoji's, unless a token follows them.
    guard let endID = tokenizer.eosTokenId, let end = tokenizer.eosToken else {
      return tokenizer.decode(tokens: ids)
    }
    let text = tokenizer.decode(tokens: ids + [endID])
    return String(decoding: text.utf8.dropLast(end.utf8.count), as: UTF8.self)
  }

  /// Only the library's reader of files keeps apart the tokens that Swift's strings call equal.
  private static func parse(_ json: Data) throws -> Config {
    let file = FileManager.default.temporaryDirectory.appending(path: UUID().uuidString)
    try json.write(to: file)
    defer { try? FileManager.default.removeItem(at: file) }
    return try HubApi.shared.configuration(fileURL: file)
  }
}
