//! Turns a file's bytes into text, by its byte-order mark.

use crate::error::hinted;
use anyhow::Result;
use encoding_rs::{Encoding, UTF_8};
use std::borrow::Cow;
use std::fmt::Display;

/// UTF-8 text without its byte-order mark. UTF-16 is refused, since some callers write the text back to its file.
pub fn decode(bytes: Vec<u8>, origin: impl Display) -> Result<String> {
    let (text, encoding, has_errors) = UTF_8.decode(&bytes);
    if has_errors || encoding != UTF_8 || text.contains('\0') {
        return Err(hinted(format!("{origin} is not UTF-8 text"), "save it as UTF-8"));
    }
    // An editor that does not know the mark may save a second one before it.
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// UTF-8, or UTF-16 as PowerShell writes it, without the byte-order mark. What is not valid is replaced.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// What follows the byte-order mark of UTF-16. `None` if `bytes` start with no such mark.
pub fn strip_utf16_bom(bytes: &[u8]) -> Option<&[u8]> {
    let (encoding, length) = Encoding::for_bom(bytes)?;
    (encoding != UTF_8).then(|| &bytes[length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        "\u{feff}café\r\n".encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn a_byte_order_mark_is_dropped() {
        for text in ["café", "\u{feff}café", "\u{feff}\u{feff}café"] {
            assert_eq!(decode(text.into(), "f").unwrap(), "café");
        }
    }

    #[test]
    fn what_is_not_utf8_text_is_refused_by_name() {
        for bytes in [utf16(u16::to_le_bytes), b"caf\xe9".into(), b"a\0b".into()] {
            assert_eq!(crate::error::causes(&decode(bytes, "f").unwrap_err()), "f is not UTF-8 text");
        }
    }

    #[test]
    fn lossy_decoding_reads_each_unicode_encoding() {
        for bytes in [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), "\u{feff}café\r\n".into()] {
            assert_eq!(decode_lossy(&bytes), "café\r\n");
        }
        assert_eq!(decode_lossy(b"caf\xe9"), "caf\u{fffd}");
    }
}
