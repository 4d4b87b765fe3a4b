{
  description = "qwen3-kernels, built with kernel-builder 0.16.2";

  inputs.kernel-builder.url = "github:huggingface/kernels/e6916be08ad89ff942726d20a6247ae39f914c03";

  outputs =
    { self, kernel-builder, ... }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      # What the tests import besides torch and pytest, for `nix run .#ci-test`.
      pythonCheckInputs = pkgs: [
        pkgs.accelerate
        pkgs.hypothesis
        pkgs.kernels
        pkgs.numpy
        pkgs.safetensors
        pkgs.scipy
        pkgs.tokenizers
        pkgs.tomlkit
        pkgs.transformers
      ];
    };
}
