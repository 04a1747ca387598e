import Foundation

/// A chat's state and its blocking work, for one thread at a time.
final class Conversation {
  /// As the Python API writes it too.
  private struct Note: Codable {
    let messages: [Message]
  }

  private(set) var messages: [Message]
  private(set) var statistics = Chat.Statistics()
  private let model: TextModel
  private let options: Chat.Options
  private var openSession: OpaquePointer?
  private var shown = ShownImages([])

  init(_ model: TextModel, _ messages: [Message], _ options: Chat.Options) {
    self.model = model
    self.messages = messages
    self.options = options
  }

  deinit {
    if let openSession { anodize_session_close(openSession) }
  }

  func reply(
    to question: Message, _ maxTokens: Int?, _ cancellation: Cancellation, emit: (String) -> Void
  ) throws(AnodizeError) {
    statistics = Chat.Statistics()
    try checkRequest(question, maxTokens)
    let prompts = model.prompts
    let asked = Turns(messages + [question], prompts, options)
    try asked.checkUsable(context: model.context)
    try show((messages + [question]).flatMap(\.images))
    let prompt = try start(asked, maxTokens)

    var stream = TextStream(prompts.tokenizer, context: prompts.hasTemplate ? [] : prompt)
    var answer = Message(role: "assistant", content: "")
    // The answer without its control tokens. Any that is left was spelled in ordinary ones.
    var spelled = ""
    func add(_ piece: String, isControl: Bool = false) {
      answer.content += piece
      spelled += isControl ? "\0" : piece
      if !piece.isEmpty { emit(piece) }
    }
    defer {
      let quoted = Set(prompts.controlTokens.tokens(in: spelled).map(\.text))
      answer.quoted = quoted.isEmpty ? nil : quoted.sorted()
      // A reply that failed before it said anything can simply be asked for again.
      if statistics.ending != nil || statistics.replyTokens > 0 {
        let forgotten = anodize_session_statistics(openSession).forgotten_turns
        messages = asked.without(Int(forgotten)) + [answer]
      }
    }

    let ending = try pull(asked, cancellation) { token in
      add(stream.add(token), isControl: prompts.controlTokens.ids.contains(token))
    }
    statistics.ending = ending
    add(stream.finish(wasCut: ending != .endToken))
  }

  func save(to url: URL) throws(AnodizeError) {
    let note = try blaming(.badArgument, "cannot save the messages") {
      [UInt8](try JSONEncoder().encode(Note(messages: messages)))
    }
    try check(anodize_session_save(session(), url.path, note, note.count))
  }

  func restore(from url: URL) throws(AnodizeError) {
    var start: UnsafePointer<UInt8>?
    var count = 0
    try check(anodize_session_restore(session(), url.path, &start, &count))
    let note = Data(UnsafeBufferPointer(start: start, count: count))
    messages = try blaming(.badFile, "\(url.path) holds no messages") {
      try JSONDecoder().decode(Note.self, from: note).messages
    }
    statistics = Chat.Statistics()
  }

  private func checkRequest(_ question: Message, _ maxTokens: Int?) throws(AnodizeError) {
    if question.content.allSatisfy(\.isWhitespace) && question.images.isEmpty {
      throw AnodizeError(.badArgument, "the prompt is empty")
    }
    // A template writes a role as it is, so one could hold a control token.
    for role in messages.map(\.role) {
      if role.isEmpty || !role.allSatisfy({ $0.isLetter || $0.isNumber || $0 == "_" }) {
        throw AnodizeError(.badArgument, "a role must be a word, such as user, unlike \(role)")
      }
    }
    if messages.contains(where: { $0.role != "user" && !$0.images.isEmpty }) {
      throw AnodizeError(.badArgument, "only a user's message can have images")
    }
    if let maxTokens, maxTokens < 0 {
      throw AnodizeError(.badArgument, "a reply cannot be limited to \(maxTokens) tokens")
    }
    if let rule = model.generationConfig.otherRules.first, !options.ignoresUnsupportedRules {
      throw AnodizeError(.unsupportedRule, "the model asks for \(rule), which Swift cannot apply")
    }
  }

  // MARK: The engine

  private func session() throws(AnodizeError) -> OpaquePointer {
    if openSession == nil { try check(anodize_session_open(model.engine.handle, &openSession)) }
    return openSession!
  }

  private func show(_ images: [ChatImage]) throws(AnodizeError) {
    if images == shown.images { return }
    let new = ShownImages(images)
    try check(anodize_session_show(session(), new.borrowed, new.borrowed.count))
    shown = new
  }

  /// Gives the prompt.
  private func start(_ asked: Turns, _ maxTokens: Int?) throws(AnodizeError) -> [Int32] {
    let (sampler, own) = (options.sampler, model.generationConfig)
    var request = anodize_default_request(model.engine.handle)
    request.temperature = sampler.temperature
    request.top_k = Int32(clamping: sampler.topK)
    request.top_p = sampler.topP
    request.min_p = sampler.minP
    request.repetition_penalty = sampler.repetitionPenalty ?? own.repetitionPenalty
    request.seed = sampler.seed ?? .random(in: .min ... .max)
    request.max_tokens = maxTokens.map { Int32(clamping: $0) } ?? -1
    request.lookup = options.lookup
    let (prompt, checkpoint) = try asked.prompt(without: 0)
    request.checkpoint = checkpoint
    asked.lend(to: &request)

    let session = try session()
    let vocabulary = anodize_model_info(model.engine.handle).vocabulary
    let status = own.suppressedTokens.filter { $0 < vocabulary }.withUnsafeBufferPointer {
      request.banned_tokens = $0.baseAddress
      request.banned_token_count = $0.count
      return anodize_session_start(session, prompt, prompt.count, &request)
    }
    try asked.check(status)
    return prompt
  }

  /// Takes the started reply's tokens until it ends.
  private func pull(_ asked: Turns, _ cancellation: Cancellation, take: (Int32) -> Void)
    throws(AnodizeError) -> Chat.Statistics.Ending
  {
    let session = try session()
    cancellation.watch(session)
    defer {
      cancellation.watch(nil)
      count(anodize_session_statistics(session))
    }
    var token: Int32 = 0
    while true {
      let status = anodize_session_next(session, nil, &token)
      switch Int(status) {
      case ANODIZE_END_TOKEN: return .endToken
      case ANODIZE_TOKEN_LIMIT: return .tokenLimit
      case ANODIZE_CONTEXT_FULL: return .contextFull
      case ANODIZE_CANCELLED: return .cancelled
      default:
        try asked.check(status)
        take(token)
      }
    }
  }

  private func count(_ counts: AnodizeStatistics) {
    statistics.promptTokens = Int(counts.prompt_tokens)
    statistics.reusedTokens = Int(counts.reused_tokens)
    statistics.promptSeconds = counts.prompt_seconds
    statistics.replyTokens = Int(counts.reply_tokens)
    statistics.passes = Int(counts.passes)
    statistics.replySeconds = counts.reply_seconds
  }
}
