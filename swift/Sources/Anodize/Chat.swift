import Foundation

/// Turns with a model. Each chat has its own cache, and shares the model's weights.
///
/// Any task may use a chat. Its replies and other calls take effect in the order they were made.
public final class Chat: Sendable {
  public struct Options: Sendable {
    public var sampler: Sampler
    /// Drafts tokens from the text so far, and verifies each draft in one pass.
    public var lookup: Bool
    /// Drops the oldest turns when the context is full. Otherwise that ends a reply, and refuses a
    /// prompt.
    public var forgets: Bool
    /// Variables of the chat template, such as `enable_thinking`.
    public var templateArguments: [String: any Sendable]
    /// Goes on where `AnodizeError.Kind.unsupportedRule` would be thrown.
    public var ignoresUnsupportedRules: Bool

    public init(
      sampler: Sampler = Sampler(), lookup: Bool = true, forgets: Bool = false,
      templateArguments: [String: any Sendable] = [:], ignoresUnsupportedRules: Bool = false
    ) {
      self.sampler = sampler
      self.lookup = lookup
      self.forgets = forgets
      self.templateArguments = templateArguments
      self.ignoresUnsupportedRules = ignoresUnsupportedRules
    }
  }

  /// About one reply. The prompt's time includes choosing the reply's first token.
  public struct Statistics: Sendable {
    public enum Ending: Sendable { case endToken, tokenLimit, contextFull, cancelled }

    public internal(set) var promptTokens = 0
    /// Of the prompt's tokens, those that were already in the cache.
    public internal(set) var reusedTokens = 0
    public internal(set) var promptSeconds = 0.0
    public internal(set) var replyTokens = 0
    /// The model's passes after the prompt. With prompt lookup, one can give several tokens.
    public internal(set) var passes = 0
    public internal(set) var replySeconds = 0.0
    /// nil if the reply failed.
    public internal(set) var ending: Ending?

    /// Of the reply after its first token.
    public var tokensPerSecond: Double? {
      replyTokens > 1 && replySeconds > 0 ? Double(replyTokens - 1) / replySeconds : nil
    }
  }

  private let queue = DispatchQueue(label: "Anodize.Chat", qos: .userInitiated)
  /// Touched only on `queue`.
  nonisolated(unsafe) private let conversation: Conversation

  public init(
    _ model: TextModel, system: String? = nil, messages: [Message] = [],
    options: Options = Options()
  ) {
    let opening = system.map { [Message(role: "system", content: $0)] } ?? []
    conversation = Conversation(model, opening + messages, options)
  }

  /// The model's answer, piece by piece. It throws only `AnodizeError`.
  ///
  /// The model does not wait for the reader. Cancelling the task, or leaving the loop, ends the
  /// reply, even while its prompt is being read. The turn is kept, with the text written by then.
  ///
  /// `images` stand before the text, for a model that `takesImages`.
  public func reply(to prompt: String, images: [ChatImage] = [], maxTokens: Int? = nil)
    -> AsyncThrowingStream<
      String, any Error
    >
  {
    let (stream, continuation) = AsyncThrowingStream.makeStream(of: String.self)
    let cancellation = Cancellation()
    continuation.onTermination = { _ in cancellation.request() }
    queue.async {
      do {
        let question = Message(role: "user", content: prompt, images: images)
        try self.conversation.reply(to: question, maxTokens, cancellation) {
          continuation.yield($0)
        }
        continuation.finish()
      } catch {
        continuation.finish(throwing: error)
      }
    }
    return stream
  }

  public var messages: [Message] {
    get async { await read { $0.messages } }
  }

  /// Of the latest reply.
  public var statistics: Statistics {
    get async { await read { $0.statistics } }
  }

  /// Writes the messages and the cache, so that `restore` has nothing to compute.
  public func save(to url: URL) async throws(AnodizeError) {
    try await queue.run { () throws(AnodizeError) in try self.conversation.save(to: url) }
  }

  /// Takes the saved messages in place of its own. Its options stay as they are.
  public func restore(from url: URL) async throws(AnodizeError) {
    try await queue.run { () throws(AnodizeError) in try self.conversation.restore(from: url) }
  }

  private func read<Value: Sendable>(_ part: @escaping @Sendable (Conversation) -> Value) async
    -> Value
  {
    await withCheckedContinuation { continuation in
      queue.async { continuation.resume(returning: part(self.conversation)) }
    }
  }
}

/// Cancels one reply, whenever the request comes, and never a later one of the same session.
final class Cancellation: @unchecked Sendable {
  private let lock = NSLock()
  private var isRequested = false
  private var session: OpaquePointer?

  func request() {
    lock.withLock {
      isRequested = true
      if let session { anodize_session_cancel(session) }
    }
  }

  /// Give it the session once the reply has started there, and nil when that has ended.
  func watch(_ session: OpaquePointer?) {
    lock.withLock {
      self.session = session
      if isRequested, let session { anodize_session_cancel(session) }
    }
  }
}
