// Runs the model.pte that export.py writes.
import Anodize
import ExecuTorch
import Foundation

do {
  let module = Module(filePath: "model.pte")
  try module.load("forward")
  let input = Tensor<Float>([1, 2, 3, 4], shape: [1, 4])
  let output = try Tensor<Float>(module.forward(input)).scalars()
  print("\(output), on \(String(cString: anodize_device_name()))")
  exit(output == [10.0, 30.0] ? 0 : 1)
} catch {
  // ExecuTorch gives a code. Anodize has the cause, on the thread that made the call.
  print("\(error): \(String(cString: anodize_last_error()))")
  exit(1)
}
