//! Undoes gzip, xz and zstd, which it tells by their first bytes: names and media types are too often wrong.

use liblzma::stream::{CONCATENATED, Stream};
use std::io::{self, BufReader, Cursor, Read};

const MAGIC_LENGTH: u64 = 6;
const BUFFER_SIZE: usize = 256 << 10;
/// `xz -9` needs 65 MiB, and a header can ask for 4 GiB. zstd has a limit of its own, of 128 MiB.
const MAX_XZ_MEMORY: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    /// Reads the first bytes of `input`. `None` if it is not compressed in one of these ways.
    pub fn of(input: impl Read) -> io::Result<Option<Self>> {
        Ok(Self::from_magic(&read_magic(input)?))
    }

    fn from_magic(magic: &[u8]) -> Option<Self> {
        match magic {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

fn read_magic(input: impl Read) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    input.take(MAGIC_LENGTH).read_to_end(&mut magic)?;
    Ok(magic)
}

/// The content of `input`, which is passed on as it is if it is not compressed.
///
/// Streams that follow one another are all read, and other bytes after them are an error. The caller limits the size.
pub fn reader<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let magic = read_magic(&mut input)?;
    let compression = Compression::from_magic(&magic);
    let input = Cursor::new(magic).chain(input);
    let buffered = |input| BufReader::with_capacity(BUFFER_SIZE, input);
    Ok(match compression {
        None => Box::new(input),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(buffered(input))),
        Some(Compression::Xz) => {
            let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(buffered(input), stream))
        }
        Some(Compression::Zstd) => Box::new(zstd::stream::read::Decoder::with_buffer(buffered(input))?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compressed(content: &[u8]) -> [Vec<u8>; 3] {
        let mut gzip = Vec::new();
        flate2::read::GzEncoder::new(content, Default::default()).read_to_end(&mut gzip).unwrap();
        [gzip, liblzma::encode_all(content, 1).unwrap(), zstd::encode_all(content, 1).unwrap()]
    }

    fn read(input: impl Read) -> io::Result<String> {
        io::read_to_string(reader(input)?)
    }

    #[test]
    fn each_format_is_found_even_if_its_magic_comes_in_pieces() {
        for bytes in compressed(b"content") {
            assert_eq!(read(bytes[..1].chain(&bytes[1..])).unwrap(), "content");
        }
    }

    #[test]
    fn streams_that_follow_one_another_are_all_read() {
        for bytes in compressed(b"twice ") {
            assert_eq!(read(&bytes.repeat(2)[..]).unwrap(), "twice twice ");
        }
    }

    #[test]
    fn a_cut_stream_is_an_error() {
        for bytes in compressed(b"content") {
            assert!(read(&bytes[..bytes.len() - 3]).is_err());
        }
    }

    #[test]
    fn plain_content_is_passed_on() {
        for text in ["", "ab", "longer than any magic"] {
            assert_eq!(read(text.as_bytes()).unwrap(), text);
        }
    }
}
