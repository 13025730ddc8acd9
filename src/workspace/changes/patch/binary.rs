//! Git's binary patch: a file's whole content, deflated, in base 85.

use flate2::Compression;
use flate2::write::ZlibEncoder;
use std::io::{self, Write};

const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the letter for its number of bytes, from one up.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The new content comes first. The old is for applying it in reverse.
pub fn write(out: &mut dyn Write, old: &[u8], new: &[u8]) -> io::Result<()> {
    writeln!(out, "GIT binary patch")?;
    write_literal(out, new)?;
    write_literal(out, old)
}

fn write_literal(out: &mut dyn Write, content: &[u8]) -> io::Result<()> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content)?;
    writeln!(out, "literal {}", content.len())?;
    for bytes in encoder.finish()?.chunks(LENGTHS.len()) {
        let mut line = vec![LENGTHS[bytes.len() - 1]];
        for group in bytes.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(word) as usize;
            line.extend([85 * 85 * 85 * 85, 85 * 85 * 85, 85 * 85, 85, 1].map(|unit| DIGITS[value / unit % 85]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
    writeln!(out)
}
