//! Takes a request apart. Every byte of it is the guest's.

use rustix::io::{Errno, Result};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use zerocopy::FromBytes;

/// One name within a folder: never empty, `.` or `..`, and with no slash. No other reaches a system call.
#[derive(Clone, Copy, Debug)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        match bytes {
            b"" | b"." | b".." => Err(Errno::INVAL),
            _ if bytes.contains(&b'/') => Err(Errno::INVAL),
            _ if bytes.len() > 255 => Err(Errno::NAMETOOLONG),
            _ => Ok(Self(bytes)),
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn within(self, folder: &Path) -> PathBuf {
        folder.join(OsStr::from_bytes(self.0))
    }
}

/// What is left of a request.
pub struct Arguments<'a>(pub &'a [u8]);

impl<'a> Arguments<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn text(&mut self) -> Result<&'a [u8]> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?.to_bytes();
        self.0 = &self.0[text.len() + 1..];
        Ok(text)
    }

    pub fn name(&mut self) -> Result<Name<'a>> {
        Name::new(self.text()?)
    }
}
