//! A path that can be stored as text, whatever bytes its names hold.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathKey(pub PathBuf);

impl<T: AsRef<Path> + ?Sized> From<&T> for PathKey {
    fn from(path: &T) -> Self {
        Self(path.as_ref().into())
    }
}

impl std::borrow::Borrow<Path> for PathKey {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

impl std::ops::Deref for PathKey {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl serde::Serialize for PathKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&percent_encode(self.0.as_os_str().as_bytes(), ESCAPED))
    }
}

impl<'de> serde::Deserialize<'de> for PathKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(OsString::from_vec(percent_decode_str(&String::deserialize(deserializer)?).collect()).into()))
    }
}
