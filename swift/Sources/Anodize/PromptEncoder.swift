import Foundation

/// From messages to token ids, so that only the template and the model write control tokens.
///
/// A chat is rendered twice: as it is, and with a stand-in for each character of a user's that can
/// open a control token. If the two agree on their control tokens, the first is tokenized as it is.
/// Otherwise the second is, in pieces that are cut inside each control token of the user's.
struct PromptEncoder: Sendable {
  /// Digits pass unchanged through a template's `trim`, `upper` and `tojson`.
  private static let standIn = Array("7305918264037461".utf8)
  private static let codeDigits = 7

  let tokenizer: any ChatTokenizer
  let controlTokens: ControlTokens
  let hasTemplate: Bool
  let imageText: ImageText?

  init(_ tokenizer: any ChatTokenizer, _ files: TokenizerFiles, imageRule: [UInt8]? = nil) throws {
    imageText = try ImageText(files, rule: imageRule)
    let config = try JSONSerialization.jsonObject(with: files.config) as? [String: Any] ?? [:]
    let texts = try config["chat_control_tokens"] as? [String] ?? Self.specialTokens(files)
    self.tokenizer = tokenizer
    hasTemplate = config["chat_template"].map { !($0 is NSNull) } ?? false
    controlTokens = ControlTokens(
      // Ordinary text gives the unknown token too.
      texts.filter { $0 != config["unk_token"] as? String }.compactMap { text in
        tokenizer.encode(text, addsSpecialTokens: false).last.map { .init(text: text, id: $0) }
      })
  }

  private static func specialTokens(_ files: TokenizerFiles) throws -> [String] {
    let definition = try JSONSerialization.jsonObject(with: files.tokenizer) as? [String: Any]
    let added = definition?["added_tokens"] as? [[String: Any]] ?? []
    return added.filter { $0["special"] as? Bool == true }.compactMap { $0["content"] as? String }
  }

  /// With no chat template, the messages are joined into one text to be continued.
  func encode(_ messages: [Message], arguments: [String: any Sendable]) throws(AnodizeError)
    -> [Int32]
  {
    let text = try render(messages, arguments).text
    // Arguments can be documents. Those that stand for the template's own marks stay real.
    var variables = arguments
    for (name, value) in arguments where !name.hasSuffix("_token") {
      variables[name] = escapeTexts(in: value)
    }
    let images = messages.flatMap(\.images)
    // Nothing but an image may stand for one, even in the model's own replies.
    let marks = imageText.map { [$0.placeholder, $0.token] } ?? []
    let (escaped, shown) = try render(messages.map { escape($0, alsoQuoting: marks) }, variables)
    guard shown == images.count else {
      throw AnodizeError(.tokenizer, "the model's chat template does not show each image once")
    }
    let allowed =
      controlTokens.tokens(in: escaped).map(\.id)
      + tokenizer.encode("", addsSpecialTokens: !hasTemplate)

    // A template may act on a control token in a user's text without writing it.
    let isSpelled = messages.contains {
      $0.role != "assistant" && !controlTokens.tokens(in: $0.content).isEmpty
    }
    if !isSpelled {
      let tokens = tokenizer.encode(text, addsSpecialTokens: !hasTemplate)
      if holdsOnly(allowed, tokens) { return tokens }
    }
    let pieces = unescapedPieces(escaped)
    let tokens =
      tokenizer.encode(pieces[0], addsSpecialTokens: !hasTemplate)
      + pieces.dropFirst().flatMap(encodeContinuation)
    guard holdsOnly(allowed, tokens) else {
      throw AnodizeError(.tokenizer, "the tokenizer makes a control token out of a message's text")
    }
    return tokens
  }

  private func render(_ messages: [Message], _ arguments: [String: any Sendable])
    throws(AnodizeError) -> (text: String, placeholders: Int)
  {
    var messages = messages
    for index in messages.indices { messages[index].isInParts = imageText?.needsParts ?? false }
    let mark = imageText?.placeholder ?? ""
    let text = try blaming(.tokenizer, "the model's chat template failed") {
      hasTemplate
        ? try tokenizer.render(messages, arguments: arguments)
        : messages.map { String(repeating: mark, count: $0.images.count) + $0.content }.joined()
    }
    let images = messages.flatMap(\.images)
    guard let imageText, !images.isEmpty else { return (text, 0) }
    let (expanded, found) = try imageText.expand(text, images)
    return (expanded, found)
  }

  /// Whether `tokens` has no control token more often than `allowed` does.
  private func holdsOnly(_ allowed: [Int32], _ tokens: [Int32]) -> Bool {
    let limits = Dictionary(grouping: allowed) { $0 }
    let found = Dictionary(grouping: tokens.filter(controlTokens.ids.contains)) { $0 }
    return found.allSatisfy { $0.value.count <= limits[$0.key, default: []].count }
  }

  private func escape(_ message: Message, alsoQuoting marks: [String]) -> Message {
    var escaped = message
    escaped.others = message.others.mapValues { $0.mapTexts(escape) }
    if message.role == "assistant" {
      escaped.content = ((message.quoted ?? []) + marks).reduce(message.content) {
        $0.replacingOccurrences(of: $1, with: escape($1), options: .literal)
      }
    } else {
      escaped.content = escape(message.content)
    }
    return escaped
  }

  private func escapeTexts(in value: any Sendable) -> any Sendable {
    if let text = value as? String { return escape(text) }
    if let items = value as? [any Sendable] { return items.map { escapeTexts(in: $0) } }
    if let entries = value as? [String: any Sendable] {
      return entries.mapValues { escapeTexts(in: $0) }
    }
    return value
  }

  private func escape(_ text: String) -> String {
    let prefix = String(decoding: Self.standIn, as: UTF8.self)
    return text.unicodeScalars.map {
      controlTokens.firstScalars.contains($0)
        ? prefix + String(format: "%0\(Self.codeDigits)d", $0.value) : String($0)
    }.joined()
  }

  private func unescapedPieces(_ escaped: String) -> [String] {
    var rest = Array(escaped.utf8)[...]
    var bytes: [UInt8] = []
    var restored: [Range<Int>] = []
    while !rest.isEmpty {
      if let scalar = standInScalar(opening: rest) {
        restored.append(bytes.count..<bytes.count + scalar.utf8.count)
        bytes += scalar.utf8
        rest.removeFirst(Self.standIn.count + Self.codeDigits)
      } else {
        bytes.append(rest.removeFirst())
      }
    }
    let cuts = restored.filter { controlTokens.token(at: $0.lowerBound, in: bytes) != nil }
    let ends = cuts.map(\.upperBound) + [bytes.count]
    return zip([0] + ends, ends).map { String(decoding: bytes[$0..<$1], as: UTF8.self) }
  }

  private func standInScalar(opening bytes: ArraySlice<UInt8>) -> Unicode.Scalar? {
    guard bytes.starts(with: Self.standIn) else { return nil }
    let digits = bytes.dropFirst(Self.standIn.count).prefix(Self.codeDigits)
    guard digits.count == Self.codeDigits,
      let code = UInt32(String(decoding: digits, as: UTF8.self)), let scalar = Unicode.Scalar(code),
      controlTokens.firstScalars.contains(scalar)
    else { return nil }
    return scalar
  }

  /// SentencePiece opens a text with a space, so a later piece is tokenized after a line end.
  private func encodeContinuation(_ piece: String) -> [Int32] {
    let lineEnd = tokenizer.encode("\n", addsSpecialTokens: false)
    let tokens = tokenizer.encode("\n" + piece, addsSpecialTokens: false)
    return tokens.starts(with: lineEnd)
      ? Array(tokens.dropFirst(lineEnd.count)) : tokenizer.encode(piece, addsSpecialTokens: false)
  }
}
