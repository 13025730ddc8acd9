//! The two archives inside a `.deb`.

use anyhow::{Context, Result, bail};
use sbx_base::decompress;
use std::io::Read;

pub type Entry<'a, 'b> = tar::Entry<'a, Box<dyn Read + 'b>>;

/// Calls `each` with every entry of `control` or `data`, and its path with no slash at either end.
pub fn read(deb: &[u8], part: &str, mut each: impl FnMut(&str, &mut Entry<'_, '_>) -> Result<()>) -> Result<()> {
    let mut members = ar::Archive::new(deb);
    while let Some(member) = members.next_entry() {
        let member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        match name.strip_prefix(part) {
            None => continue,
            Some(".tar" | ".tar.xz" | ".tar.gz" | ".tar.zst") => {}
            Some(_) => bail!("{name} is compressed in an unknown way"),
        }
        for entry in tar::Archive::new(decompress::reader(member)?).entries()? {
            let mut entry = entry?;
            let path = tidy(&entry.path_bytes());
            each(&path, &mut entry).with_context(|| format!("/{path}"))?;
        }
        return Ok(());
    }
    bail!("it has no {part} archive")
}

pub fn tidy(path: &[u8]) -> String {
    let path = String::from_utf8_lossy(path);
    path.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/")
}

pub fn content(entry: &mut Entry<'_, '_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(entry.size() as usize);
    entry.read_to_end(&mut bytes)?;
    Ok(bytes)
}
