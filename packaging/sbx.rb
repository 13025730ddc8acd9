class Sbx < Formula
  desc "Run a coding agent in a microVM that sees one folder and none of your keys"
  homepage "@URL@"
  version "@VERSION@"
  license "Apache-2.0"

  on_macos do
    depends_on arch: :arm64
    depends_on "qemu"
  end

  # @ARCHIVES@
  def install
    prefix.install "bin", "share"
  end

  test do
    assert_match version.to_s, shell_output("#{bin}/sbx --version")
  end
end
