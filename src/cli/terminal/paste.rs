//! Copies an image that the user pastes or drops into the guest, and pastes its path there instead.
//! Only what comes from the keyboard starts this, and only an image is ever read.

use sbx_sandbox::Sandbox;
use sbx_secrets::CommandEnv;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::sync::mpsc;

const BEGIN: &str = "\x1b[200~";
const END: &str = "\x1b[201~";
/// Plain, and as kitty's and xterm's richer keyboards send it.
const CONTROL_V: [&str; 3] = ["\x16", "\x1b[118;5u", "\x1b[27;5;118~"];
const MAX_PASTE: usize = 8 << 10;
const MAX_IMAGE: u64 = 32 << 20;
const MAX_IMAGES: usize = 16;

#[derive(Debug, PartialEq)]
enum PastedImages {
    Clipboard,
    Files(Vec<PathBuf>),
}

#[derive(Clone)]
pub struct Screenshots(pub Sandbox);

fn parse_paste(keys: &[u8]) -> Option<PastedImages> {
    let keys = str::from_utf8(keys).ok()?;
    // A terminal has nothing to paste when the clipboard holds an image.
    if CONTROL_V.contains(&keys) || keys.strip_prefix(BEGIN) == Some(END) {
        return Some(PastedImages::Clipboard);
    }
    let text = keys.strip_prefix(BEGIN)?.strip_suffix(END)?.trim();
    let path = |word: &str| {
        if word.starts_with("file://") {
            url::Url::parse(word).ok()?.to_file_path().ok()
        } else {
            word.starts_with('/').then(|| word.into())
        }
    };
    // Terminals quote a name with spaces, escape it, or do neither.
    let words = shlex::split(&text.replace('\r', "\n")).filter(|words| (1..=MAX_IMAGES).contains(&words.len()));
    let quoted = words.and_then(|words| words.iter().map(|word| path(word)).collect());
    quoted.or_else(|| Some(vec![path(text)?])).map(PastedImages::Files)
}

/// The image's bytes, and the file extension for its format.
fn image(source: impl Read) -> Option<(Vec<u8>, &'static str)> {
    let mut source = source.take(MAX_IMAGE + 1);
    let mut content = vec![0; 12];
    source.read_exact(&mut content).ok()?;
    let extension = match content[..] {
        [0x89, b'P', b'N', b'G', ..] => "png",
        [0xff, 0xd8, 0xff, ..] => "jpg",
        [b'G', b'I', b'F', b'8', ..] => "gif",
        [b'R', b'I', b'F', b'F', .., b'W', b'E', b'B', b'P'] => "webp",
        _ => return None,
    };
    source.read_to_end(&mut content).ok().filter(|_| source.limit() > 0).map(|_| (content, extension))
}

impl Screenshots {
    /// Returns the copies' paths in the guest. On any failure it is `None`, and the keys pass unchanged.
    fn copy_to_guest(&self, request: PastedImages) -> Option<String> {
        let shares = self.0.spec().ok()?.direct_shares();
        let shares = Vec::from_iter(shares.iter().map(|share| Path::new(&share.host)));
        let images = match request {
            PastedImages::Clipboard => {
                let mut shell = CommandEnv::new(crate::env(), &shares).shell(sbx_host::clipboard::PRINT_IMAGE);
                let mut child = shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
                let pasted = image(child.stdout.take()?);
                // This only reaps it: the output shows whether it found an image.
                let _ = child.wait();
                vec![pasted?]
            }
            PastedImages::Files(paths) => {
                let open = |path: &PathBuf| {
                    let real = path.canonicalize().ok().filter(|real| real.is_file())?;
                    // A link in a workspace may be the guest's.
                    let folders = Vec::from_iter(path.ancestors().skip(1).flat_map(Path::canonicalize));
                    let leaves =
                        |share: &&Path| folders.iter().any(|it| it.starts_with(share)) && !real.starts_with(share);
                    image(std::fs::File::open(&real).ok().filter(|_| !shares.iter().any(leaves))?)
                };
                paths.iter().map(open).collect::<Option<_>>()?
            }
        };
        let copy = |(content, extension): (Vec<u8>, &str)| {
            let path = format!("/tmp/pasted-{}.{extension}", sbx_base::random::hex::<4>().ok()?);
            sbx_sandbox::client::capture(&self.0, &["sh", "-c", r#"cat >"$0""#, &path], &content[..], 0)
                .ok()
                .map(|_| path)
        };
        Some(images.into_iter().map(copy).collect::<Option<Vec<_>>>()?.join(" "))
    }

    /// What the guest gets for `keys`. Anything but an image passes as it is.
    pub async fn pass(&self, mut keys: Vec<u8>, later: &mut mpsc::Receiver<Vec<u8>>) -> Vec<u8> {
        while keys.starts_with(BEGIN.as_bytes())
            && !keys.ends_with(END.as_bytes())
            && keys.len() < MAX_PASTE
            && let Ok(Some(more)) = tokio::time::timeout(Duration::from_millis(100), later.recv()).await
        {
            keys.extend(more);
        }
        let Some(request) = parse_paste(&keys) else { return keys };
        let this = self.clone();
        let copied = tokio::task::spawn_blocking(move || this.copy_to_guest(request)).await.ok().flatten();
        copied.map_or(keys, |paths| format!("{BEGIN}{paths}{END}").into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_file_is_recognised_however_it_is_quoted() {
        for text in ["'/a b/c.png' ", r"/a\ b/c.png", "/a b/c.png", "file:///a%20b/c.png\r\n"] {
            assert_eq!(
                parse_paste(format!("{BEGIN}{text}{END}").as_bytes()),
                Some(PastedImages::Files(vec!["/a b/c.png".into()]))
            );
        }
    }

    #[test]
    fn typed_text_and_terminal_responses_are_not_a_paste() {
        for keys in ["/a.png".into(), "\x1b]l/a.png\x1b\\".into(), "a\x16".into(), format!("{BEGIN}see /a.png{END}")] {
            assert_eq!(parse_paste(keys.as_bytes()), None);
        }
    }

    #[test]
    fn only_an_image_of_a_sane_size_is_read() {
        assert_eq!(image(&b"RIFF....WEBPrest"[..]), Some((b"RIFF....WEBPrest".into(), "webp")));
        assert_eq!([image(&b"-----BEGIN PRIVATE"[..]), image(b"\x89PNG".chain(std::io::repeat(0)))], [None, None]);
    }
}
