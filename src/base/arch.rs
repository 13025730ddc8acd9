//! CPU architectures. A guest's is a value, so a host of either can emulate the other.

use crate::error::hinted;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    #[cfg(target_arch = "x86_64")]
    pub const HOST: Self = Self::Amd64;
    #[cfg(target_arch = "aarch64")]
    pub const HOST: Self = Self::Arm64;

    /// As Debian, OCI and `--arch` have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As Linux's `uname -m`, Rust and QEMU have it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Where Debian keeps its libraries, from the root.
    pub fn library_folder(self) -> String {
        format!("usr/lib/{}-linux-gnu", self.machine())
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Arch {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('-', "_");
        let found = Self::ALL.into_iter().find(|arch| [arch.name(), arch.machine()].contains(&name.as_str()));
        found.ok_or_else(|| hinted(format!("`{}` is not an architecture", text.escape_debug()), "amd64 or arm64"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_has_its_usual_spellings() {
        let parse = |text: &str| text.parse::<Arch>().ok();
        assert_eq!(["amd64", "x86_64", " X86-64 "].map(parse), [Some(Arch::Amd64); 3]);
        assert_eq!(["arm64", "aarch64", "ARM64"].map(parse), [Some(Arch::Arm64); 3]);
        assert_eq!(["", "arm", "riscv64"].map(parse), [None; 3]);
    }
}
