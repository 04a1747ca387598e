import Foundation

/// The messages that a reply answers, and their prompt with or without its oldest turns.
final class Turns {
  /// More bytes than any token stands for. It bounds the text worth tokenizing, which is slow.
  private static let longestToken = 256
  private static let neverForgotten = ["system", "developer"]

  private let messages: [Message]
  private let prompts: PromptEncoder
  private let arguments: [String: any Sendable]
  /// A turn starts at a user's message.
  private let starts: [Int]
  /// How many turns may be forgotten.
  private let old: Int

  /// What the engine was last given, or why it got nothing.
  private var lent = UnsafeMutableBufferPointer<Int32>.allocate(capacity: 0)
  private var failure: AnodizeError?

  init(_ messages: [Message], _ prompts: PromptEncoder, _ options: Chat.Options) {
    self.messages = messages
    self.prompts = prompts
    arguments = options.templateArguments
    starts = messages.indices.filter { messages[$0].role == "user" }
    old = options.forgets ? starts.count - 1 : 0
  }

  deinit { lent.deallocate() }

  func without(_ turns: Int) -> [Message] {
    let start = turns > 0 ? starts[turns] : 0
    return messages[..<start].filter { Self.neverForgotten.contains($0.role) } + messages[start...]
  }

  func prompt(without turns: Int) throws(AnodizeError) -> (tokens: [Int32], checkpoint: Int) {
    let tokens = try encode(without(turns), opensReply: true)
    // What follows the messages opens the reply, and a template may write that differently later.
    let closed = try encode(without(turns), opensReply: false)
    return (tokens, zip(tokens, closed).prefix { $0 == $1 }.count)
  }

  func checkUsable(context: Int) throws(AnodizeError) {
    if without(old).reduce(0, { $0 + $1.content.utf8.count }) > context * Self.longestToken {
      throw AnodizeError(
        .contextFull, "the prompt is far longer than the context of \(context) tokens")
    }
    // A template leaves out, in silence, whatever it was not written for.
    let system = Message(role: "system", content: "!")
    let question = Message(role: "user", content: "?")
    if messages.contains(where: { $0.role == "system" }),
      try encode([system, question], opensReply: true) == encode([question], opensReply: true)
    {
      throw AnodizeError(
        .badArgument, "this model's chat template has no place for a system prompt")
    }
  }

  /// Lets the engine ask for shorter prompts, for as long as this object lives.
  func lend(to request: inout AnodizeRequest) {
    request.old_turns = Int32(clamping: old)
    request.forget_context = Unmanaged.passUnretained(self).toOpaque()
    request.forget = { context, turns, prompt in
      let asked = Unmanaged<Turns>.fromOpaque(context!).takeUnretainedValue()
      prompt!.pointee = asked.lendPrompt(without: Int(turns))
    }
  }

  /// Throws the cause of an engine's call that failed, which may lie in the template.
  func check(_ status: AnodizeStatus) throws(AnodizeError) {
    if let failure { throw failure }
    try Anodize.check(status)
  }

  private func lendPrompt(without turns: Int) -> AnodizePrompt {
    do {
      let (tokens, checkpoint) = try prompt(without: turns)
      lent.deallocate()
      lent = .allocate(capacity: tokens.count)
      _ = lent.initialize(from: tokens)
      return AnodizePrompt(tokens: lent.baseAddress, count: tokens.count, checkpoint: checkpoint)
    } catch {
      failure = error
      return AnodizePrompt()
    }
  }

  private func encode(_ messages: [Message], opensReply: Bool) throws(AnodizeError) -> [Int32] {
    try prompts.encode(
      messages, arguments: arguments.merging(["add_generation_prompt": opensReply]) { $1 })
  }
}
