import Anodize
import Foundation

/// A byte-level BPE with a ChatML template, which is enough for the test model and for SmolLM2.
struct SmallTokenizer: ChatTokenizer {
  struct Refusal: Error {}

  private struct Definition: Decodable {
    struct Model: Decodable {
      let vocab: [String: Int32]
      let merges: [[String]]
    }
    struct Added: Decodable {
      let content: String
      let id: Int32
    }
    let model: Model
    let added: [Added]

    enum CodingKeys: String, CodingKey {
      case model
      case added = "added_tokens"
    }
  }

  /// Each byte is written as a visible character: itself, or the next one after U+00FF.
  private static let alphabet: [String] = {
    let hidden = (0...255).filter { $0 <= 32 || (127...160).contains($0) || $0 == 173 }
    return (0...255).map {
      String(Unicode.Scalar(hidden.firstIndex(of: $0).map { 256 + $0 } ?? $0)!)
    }
  }()

  private let ids: [String: Int32]
  private let pieces: [Int32: String]
  private let ranks: [[String]: Int]
  private let marks: [String]
  private let opening: String
  private let closing: String

  init(_ files: TokenizerFiles) throws {
    let definition = try JSONDecoder().decode(Definition.self, from: files.tokenizer)
    let model = definition.model
    let config = try JSONSerialization.jsonObject(with: files.config) as! [String: Any]
    marks = definition.added.map(\.content)
    ids = model.vocab.merging(definition.added.map { ($0.content, $0.id) }) { $1 }
    pieces = Dictionary(uniqueKeysWithValues: ids.map { ($1, $0) })
    ranks = Dictionary(uniqueKeysWithValues: model.merges.enumerated().map { ($1, $0) })
    (opening, closing) = (config["bos_token"] as! String, config["eos_token"] as! String)
  }

  func render(_ messages: [Message], arguments: [String: any Sendable]) throws -> String {
    if arguments["refuse"] != nil { throw Refusal() }
    (arguments["gate"] as? Gate)?.wait()
    let turns = messages.filter { $0.role != arguments["hides"] as? String }.map {
      let calls = $0.fields["tool_calls"] as? [[String: any Sendable]] ?? []
      let parts = $0.fields["content"] as? [[String: String]]
      let content = parts?.map { $0["text"] ?? "<image>" }.joined() ?? $0.content
      let text = content + calls.compactMap { $0["name"] as? String }.joined()
      return
        "\(opening)\($0.role)\n\(text.replacingOccurrences(of: "/quiet", with: ""))\(closing)\n"
    }
    let opensReply = arguments["add_generation_prompt"] as! Bool
    return turns.joined() + (opensReply ? "\(opening)assistant\n" : "")
  }

  func encode(_ text: String, addsSpecialTokens: Bool) -> [Int32] {
    for mark in marks {
      if let found = text.range(of: mark, options: .literal) {
        let scalars = text.unicodeScalars
        return encode(String(scalars[..<found.lowerBound]), addsSpecialTokens: false) + [ids[mark]!]
          + encode(String(scalars[found.upperBound...]), addsSpecialTokens: false)
      }
    }
    let words = try! NSRegularExpression(
      pattern: #"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"#)
    return words.matches(in: text, range: NSRange(location: 0, length: text.utf16.count))
      .flatMap { merged((text as NSString).substring(with: $0.range)) }
  }

  private func merged(_ word: String) -> [Int32] {
    var parts = word.utf8.map { Self.alphabet[Int($0)] }
    while let (_, at) = parts.indices.dropLast()
      .compactMap({ at in ranks[[parts[at], parts[at + 1]]].map { ($0, at) } }).min(by: <)
    {
      parts.replaceSubrange(at...at + 1, with: [parts[at] + parts[at + 1]])
    }
    return parts.map { ids[$0]! }
  }

  func decode(_ tokens: [Int32]) -> String {
    let characters = tokens.flatMap { pieces[$0]!.unicodeScalars }
    return String(
      decoding: characters.map { UInt8(Self.alphabet.firstIndex(of: String($0))!) }, as: UTF8.self)
  }
}
