import Foundation

public struct Message: Codable, Equatable, Sendable {
  /// "system", "user", "assistant", or another role that the model's template knows.
  public var role: String
  public var content: String
  /// They stand before the text. Only a user's message can have any.
  public var images: [ChatImage]
  /// Whether the template takes even a plain text as a list of parts.
  var isInParts = false
  /// In a reply: the control tokens that the model spelled out in ordinary tokens.
  var quoted: [String]?
  /// Whatever else a saved message had, such as `tool_calls`.
  var others: [String: JSON] = [:]

  /// The message as a chat template reads it. Values are strings, numbers, booleans, nil,
  /// and arrays and dictionaries of them.
  ///
  /// With images, `content` is a list of parts, as in transformers.
  public var fields: [String: any Sendable] {
    var fields = entries.mapValues(\.plain)
    if isInParts || !images.isEmpty {
      fields["content"] =
        images.map { _ in ["type": "image"] } + [["type": "text", "text": content]]
    }
    return fields
  }

  public init(role: String, content: String, images: [ChatImage] = []) {
    self.images = images
    self.role = role
    self.content = content
  }

  public init(from decoder: any Decoder) throws {
    let container = try decoder.container(keyedBy: Key.self)
    role = try container.decode(String.self, forKey: .role)
    content = try container.decode(String.self, forKey: .content)
    images = try container.decodeIfPresent([ChatImage].self, forKey: .images) ?? []
    quoted = try container.decodeIfPresent([String].self, forKey: .quoted)
    others = try [String: JSON](from: decoder).filter { Key(rawValue: $0.key) == nil }
  }

  public func encode(to encoder: any Encoder) throws {
    var entries = entries
    entries[Key.quoted.rawValue] = quoted.map { .array($0.map(JSON.string)) }
    if !images.isEmpty {
      entries[Key.images.rawValue] = try JSONDecoder().decode(
        JSON.self, from: JSONEncoder().encode(images))
    }
    try entries.encode(to: encoder)
  }

  private enum Key: String, CodingKey { case role, content, images, quoted }

  private var entries: [String: JSON] {
    others.merging(["role": .string(role), "content": .string(content)]) { $1 }
  }
}

enum JSON: Codable, Equatable, Sendable {
  case null
  case boolean(Bool)
  case integer(Int)
  case number(Double)
  case string(String)
  case array([JSON])
  case object([String: JSON])

  init(from decoder: any Decoder) throws {
    let value = try decoder.singleValueContainer()
    if value.decodeNil() {
      self = .null
    } else if let boolean = try? value.decode(Bool.self) {
      self = .boolean(boolean)
    } else if let integer = try? value.decode(Int.self) {
      self = .integer(integer)
    } else if let number = try? value.decode(Double.self) {
      self = .number(number)
    } else if let string = try? value.decode(String.self) {
      self = .string(string)
    } else if let array = try? value.decode([JSON].self) {
      self = .array(array)
    } else {
      self = .object(try value.decode([String: JSON].self))
    }
  }

  func encode(to encoder: any Encoder) throws {
    var value = encoder.singleValueContainer()
    switch self {
    case .null: try value.encodeNil()
    case .boolean(let boolean): try value.encode(boolean)
    case .integer(let integer): try value.encode(integer)
    case .number(let number): try value.encode(number)
    case .string(let string): try value.encode(string)
    case .array(let array): try value.encode(array)
    case .object(let object): try value.encode(object)
    }
  }

  var plain: any Sendable {
    switch self {
    case .null: String?.none
    case .boolean(let boolean): boolean
    case .integer(let integer): integer
    case .number(let number): number
    case .string(let string): string
    case .array(let array): array.map(\.plain)
    case .object(let object): object.mapValues(\.plain)
    }
  }

  /// With `change` applied to every string and key.
  func mapTexts(_ change: (String) -> String) -> JSON {
    switch self {
    case .string(let string): .string(change(string))
    case .array(let array): .array(array.map { $0.mapTexts(change) })
    case .object(let object):
      .object(Dictionary(object.map { (change($0), $1.mapTexts(change)) }) { $1 })
    default: self
    }
  }
}
