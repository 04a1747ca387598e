import Foundation
import Testing

@testable import Anodize

/// What the Python API said of two images, from tests/apple/swift_tests.py.
struct ImageFixture: Decodable {
  let images: [ChatImage]
  let replies: [String]
  let spelled: [Int32]
}

@Suite(.serialized) struct ImageTests {
  let url = Fixture.folder.appending(path: "vision.pte")
  let python: ImageFixture

  init() throws {
    let json = try Data(contentsOf: Fixture.folder.appending(path: "images.json"))
    python = try JSONDecoder().decode(ImageFixture.self, from: json)
  }

  @Test func theManualsExample() async throws {
    let (width, height) = (python.images[0].width, python.images[0].height)
    let rgb = python.images[0].pixels
    let chat = Chat(try await TextModel(contentsOf: url, tokenizer: TransformersTokenizer.self))
    let photo = try ChatImage(width: width, height: height, pixels: rgb)
    for try await text in chat.reply(to: "What is this?", images: [photo]) { print(text) }
    #expect(await chat.messages[1].content.hasPrefix(python.replies[0]))
  }

  @Test func repliesArePythonsAndASavedChatKeepsItsImages() async throws {
    let model = try await TextModel(contentsOf: url, tokenizer: SmallTokenizer.self)
    let (fresh, restored) = (Chat(model), Chat(model))
    let first = fresh.reply(to: "What is this?", images: [python.images[0]], maxTokens: 8)
    #expect(try await whole(first) == python.replies[0])
    try await restored.restore(from: Fixture.folder.appending(path: "image.chat"))
    #expect(await restored.messages == fresh.messages)

    let file = Fixture.folder.appending(path: "swift-image.chat")
    try await fresh.save(to: file)
    try await fresh.restore(from: file)
    for chat in [fresh, restored] {
      let second = chat.reply(to: "And this?", images: [python.images[1]], maxTokens: 8)
      #expect(try await whole(second) == python.replies[1])
      #expect(await chat.statistics.reusedTokens > 50)
    }
  }

  @Test func textThatSpellsAnImageTokenStaysText() async throws {
    let model = try await TextModel(contentsOf: url, tokenizer: SmallTokenizer.self)
    let messages = [
      Message(role: "assistant", content: "<image>"),
      Message(role: "user", content: "<image>", images: [python.images[0]]),
    ]
    let tokens = try model.prompts.encode(messages, arguments: ["add_generation_prompt": true])
    #expect(tokens.filter(model.prompts.controlTokens.ids.contains) == python.spelled)

    let later = [messages[0], Message(role: "user", content: "Why?")]
    let image = model.prompts.tokenizer.encode("<image>", addsSpecialTokens: false)
    let text = try model.prompts.encode(later, arguments: ["add_generation_prompt": true])
    #expect(!text.contains(image[0]))
  }

  @Test func anImageNeedsNoText() async throws {
    let chat = Chat(try await TextModel(contentsOf: url, tokenizer: SmallTokenizer.self))
    _ = try await whole(chat.reply(to: "", images: [python.images[0]], maxTokens: 2))
    #expect(await chat.statistics.replyTokens == 2)
  }

  @Test func whatCannotBeShownIsRefused() async throws {
    for (width, height, bytes) in [(2, 2, 16), (0, 1, 0), (16385, 1, 3 * 16385)] {
      #expect(throws: AnodizeError.self) {
        try ChatImage(width: width, height: height, pixels: Data(count: bytes))
      }
    }
    let text = Fixture.folder.appending(path: "model.pte")
    let model = try await TextModel(contentsOf: text, tokenizer: SmallTokenizer.self)
    let reply = Chat(model).reply(to: "Hi", images: python.images)
    #expect(!model.takesImages)
    #expect(await failure { try await whole(reply) }?.description == "the model takes no images")
  }
}
