//! The host's key, and the HMAC that it puts at the end of each line.

use anyhow::{Context, Result};
use aws_lc_rs::hmac;
use sbx_base::versioned_file::{self, Format};
use serde::{Deserialize, Serialize};
use std::path::Path;

const FIELD: &str = ",\"mac\":\"";
const END: &str = "\"}";

#[derive(Serialize, Deserialize)]
struct Stored {
    key: String,
}

impl Format for Stored {
    const VERSION: u32 = 1;
}

#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    pub fn load(path: &Path) -> Result<Option<Self>> {
        Ok(Stored::load(path)?.map(|stored| Self(hmac::Key::new(hmac::HMAC_SHA256, stored.key.as_bytes()))))
    }

    /// Makes one if there is none.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.exists() {
            let _lock = versioned_file::lock_file(&path.with_extension("lock"))?;
            if !path.exists() {
                Stored { key: sbx_base::random::hex::<32>()? }.save(path)?;
            }
        }
        Self::load(path)?.context("its key has gone")
    }

    /// Its first 128 bits.
    fn mac(&self, start: &str) -> String {
        let code = hmac::sign(&self.0, start.as_bytes());
        format!("{:032x}", u128::from_be_bytes(std::array::from_fn(|index| code.as_ref()[index])))
    }

    /// Returns the object as one line, without its end, and the HMAC in it.
    pub fn seal(&self, object: &impl Serialize) -> Result<(String, String)> {
        let mut line = sbx_base::text::harmless_json(serde_json::to_string(object)?);
        line.pop();
        let mac = self.mac(&line);
        line.extend([FIELD, &mac, END]);
        Ok((line, mac))
    }

    /// The object and its HMAC, if this key sealed just that.
    pub fn unseal<'a, T: Deserialize<'a>>(&self, line: &'a [u8]) -> Option<(T, &'a str)> {
        let line = str::from_utf8(line).ok()?;
        let (start, mac) = line.strip_suffix(END)?.rsplit_once(FIELD)?;
        Some((serde_json::from_str(line).ok().filter(|_| self.mac(start) == mac)?, mac))
    }
}
