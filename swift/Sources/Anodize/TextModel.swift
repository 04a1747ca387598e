import Foundation

/// A language model that `anodize export` wrote. Any number of chats can share it.
public final class TextModel: Sendable {
  /// The most tokens in a chat.
  public var context: Int { Int(anodize_model_info(engine.handle).context) }
  /// Whether it is a vision-language model that was exported with its image encoder.
  public var takesImages: Bool { prompts.imageText != nil }
  /// Samples as the model's makers recommend.
  public var sampler: Sampler { generationConfig.sampler }

  let engine: EngineModel
  let prompts: PromptEncoder
  let generationConfig: GenerationConfig

  /// Maps the weights, compiles the kernels and builds the tokenizer, away from the caller's thread.
  ///
  /// `context` is the most tokens in a chat, which sets the memory that each one takes. By default
  /// it is the most that the file allows.
  ///
  /// `files` takes the place of the tokenizer in the file. A file of the first release needs it.
  public init<Tokenizer: ChatTokenizer>(
    contentsOf url: URL, tokenizer: Tokenizer.Type, context: Int? = nil,
    files: TokenizerFiles? = nil
  ) async throws(AnodizeError) {
    (engine, prompts, generationConfig) = try await DispatchQueue.global(qos: .userInitiated).run {
      () throws(AnodizeError) in
      let engine = try EngineModel(url, context: context)
      guard let files = try files == nil ? engine.tokenizerFiles() : files else {
        throw AnodizeError(.badFile, "\(url.path) holds no tokenizer.json; export the model again")
      }
      let prompts = try blaming(.tokenizer, "cannot load the tokenizer of \(url.path)") {
        try PromptEncoder(
          Tokenizer(files), files, imageRule: engine.bytes("get_image_rule").map(Array.init))
      }
      let settings = try blaming(.badFile, "\(url.path) is damaged") {
        try GenerationConfig(engine.file("get_generation_config") ?? Data("{}".utf8))
      }
      return (engine, prompts, settings)
    }
  }
}

/// The engine lets any thread use a model.
final class EngineModel: @unchecked Sendable {
  /// Several times the largest tokenizers.
  private static let largestFile = 1 << 28

  let handle: OpaquePointer

  init(_ url: URL, context: Int?) throws(AnodizeError) {
    if let context, context < 1 {
      throw AnodizeError(.badArgument, "the context must hold a token, and is \(context)")
    }
    var opened: OpaquePointer?
    try check(anodize_model_open(url.path, nil, Int32(clamping: context ?? 0), &opened))
    handle = opened!
  }

  init(_ url: URL, task: Int) throws(AnodizeError) {
    var opened: OpaquePointer?
    try check(anodize_task_open(AnodizeTask(task), url.path, nil, &opened))
    handle = opened!
  }

  deinit { anodize_model_close(handle) }

  func tokenizerFiles() throws(AnodizeError) -> TokenizerFiles? {
    guard let tokenizer = try file("get_tokenizer"), let config = try file("get_tokenizer_config")
    else { return nil }
    return TokenizerFiles(tokenizer: tokenizer, config: config)
  }

  /// What a constant method returns, if the model has that method.
  func bytes(_ method: String) throws(AnodizeError) -> UnsafeBufferPointer<UInt8>? {
    var start: UnsafePointer<UInt8>?
    var count = 0
    let status = anodize_model_bytes(handle, method, &start, &count)
    if status == ANODIZE_BAD_ARGUMENT { return nil }
    try check(status)
    return UnsafeBufferPointer(start: start, count: count)
  }

  /// The same, unpacked.
  func file(_ method: String) throws(AnodizeError) -> Data? {
    guard let packed = try bytes(method) else { return nil }
    // A gzip stream ends with its unpacked size, lowest byte first.
    let trailer = packed.suffix(4)
    let size = trailer.reversed().reduce(0) { $0 << 8 | Int($1) }
    var bytes = [UInt8](repeating: 0, count: size <= Self.largestFile ? size : 0)
    guard anodize_gunzip(packed.baseAddress, packed.count, &bytes, bytes.count) else {
      throw AnodizeError(.badFile, "the model's \(method) is damaged")
    }
    return Data(bytes)
  }
}
