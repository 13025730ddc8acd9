//! Java's key stores. sbx writes JKS, which every Java reads with no password.

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const PRIVATE_KEY: u32 = 1;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The checksum covers the usual password, and these words.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";
pub const HEADER_LENGTH: usize = 12;
pub const CHECKSUM_LENGTH: usize = 20;
/// The OID `x509Certificate`, which precedes each certificate in PKCS #12.
const PKCS12_CERTIFICATE: [u8; 12] = [0x06, 0x0a, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x09, 0x16, 0x01];

/// Where sbx took an entry from. It is stored as the entry's creation time, which `keytool` keeps, and never gives.
#[derive(Clone, Copy)]
pub enum Origin {
    Guest = 0,
    Jdk = 1,
}

struct Entry<'a> {
    created: u64,
    certificate: Option<&'a [u8]>,
    encoded: &'a [u8],
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self, width: usize) -> Option<u64> {
        Some(self.0.split_off(..width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// What follows its own length, which is `width` bytes wide.
    fn field(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    /// The content of a DER value.
    fn der(&mut self) -> Option<&'a [u8]> {
        match *self.0.split_off(..2)? {
            [_, width @ 0x80..=0xff] => self.field(usize::from(width & 0x7f)),
            [_, length] => self.0.split_off(..usize::from(length)),
            _ => None,
        }
    }

    fn certificate(&mut self) -> Option<&'a [u8]> {
        let _type = self.field(2)?;
        self.field(4)
    }

    fn entry(&mut self) -> Option<Entry<'a>> {
        let start = self.0;
        let tag = self.number(4)?;
        let _alias = self.field(2)?;
        let created = self.number(8)?;
        let certificate = if tag == u64::from(PRIVATE_KEY) {
            let _key = self.field(4)?;
            (0..self.number(4)?).try_for_each(|_| self.certificate().map(drop))?;
            None
        } else {
            Some(self.certificate()?)
        };
        Some(Entry { created, certificate, encoded: &start[..start.len() - self.0.len()] })
    }
}

pub fn is_jks(store: &[u8]) -> bool {
    store.starts_with(&MAGIC.to_be_bytes())
}

/// Up to the first that is damaged.
fn entries(store: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut reader = Reader(store.get(8..).filter(|_| is_jks(store)).unwrap_or_default());
    let count = reader.number(4).unwrap_or_default();
    (0..count).map_while(move |_| reader.entry())
}

/// Those that Java trusts in a store of either format. It cannot read encrypted ones either.
pub fn certificates(store: &[u8]) -> Vec<&[u8]> {
    if is_jks(store) {
        return entries(store).filter_map(|entry| entry.certificate).collect();
    }
    let bags = (0..store.len()).filter_map(|at| store[at..].strip_prefix(&PKCS12_CERTIFICATE));
    bags.filter_map(|bag| Reader(Reader(bag).der()?).der()).collect()
}

pub fn certificates_from(store: &[u8], origin: Origin) -> Vec<&[u8]> {
    entries(store).filter(|entry| entry.created == origin as u64).filter_map(|entry| entry.certificate).collect()
}

/// `store` with `roots` in place of what it has from `origin`.
pub fn replaced(store: &[u8], origin: Origin, roots: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let kept = Vec::from_iter(entries(store).filter(|it| it.created != origin as u64).map(|it| it.encoded));
    encode(kept.len() as u32, &kept.concat(), origin, roots)
}

/// `store` with more of the guest's roots. `None` if it is cut short.
pub fn extended(store: &[u8], roots: &[impl AsRef<[u8]>]) -> Option<Vec<u8>> {
    let entries = store.get(HEADER_LENGTH..store.len().checked_sub(CHECKSUM_LENGTH)?)?;
    let count = u32::from_be_bytes(*store[..HEADER_LENGTH].last_chunk()?);
    Some(encode(count, entries, Origin::Guest, roots))
}

/// It starts with `count` entries that are encoded already.
fn encode(count: u32, entries: &[u8], origin: Origin, roots: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, count.saturating_add(roots.len() as u32)].map(u32::to_be_bytes).concat();
    store.extend(entries);
    for (index, root) in roots.iter().map(AsRef::as_ref).enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("sbx-{}-{}", origin as u8, count as usize + index)));
        store.extend((origin as u64).to_be_bytes());
        store.extend(text("X.509"));
        store.extend((root.len() as u32).to_be_bytes());
        store.extend(root);
    }
    let mut checksum = sha1_smol::Sha1::new();
    checksum.update(&Vec::from_iter(PASSWORD.encode_utf16().flat_map(u16::to_be_bytes)));
    checksum.update(SALT);
    checksum.update(&store);
    store.extend(checksum.digest().bytes());
    store
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// A private key with a chain of one, and then the certificate `mine`, as `keytool` writes them.
    fn users_store() -> Vec<u8> {
        let key = b"\0\0\0\x01\0\x01k\0\0\x01\0\0\0\0\0\0\0\0\x01K\0\0\0\x01\0\x05X.509\0\0\0\x01C";
        let root = b"\0\0\0\x02\0\x06root-1\0\0\x01\0\0\0\0\0\0\x05X.509\0\0\0\x04mine";
        encode(2, &[&key[..], root].concat(), Origin::Guest, &[""; 0])
    }

    #[test]
    fn the_store_ends_with_the_checksum_that_java_expects() {
        let store = String::from_iter(replaced(b"", Origin::Guest, &[[1, 2, 3]]).iter().map(|it| format!("{it:02x}")));
        let (entries, checksum) = store.split_at(store.len() - 40);
        assert_eq!(
            entries,
            "feedfeed00000002000000010000000200077362782d302d3000000000000000000005582e35303900000003010203"
        );
        assert_eq!(checksum, "1e6b40b27572f3fcbea5ff128ba737dcf8f47e91");
    }

    #[test]
    fn adding_a_root_gives_the_store_of_the_longer_bundle() {
        let of = |roots: &[&str]| replaced(b"", Origin::Guest, roots);
        assert_eq!(extended(&of(&["a"]), &["b"]), Some(of(&["a", "b"])));
        assert_eq!(extended(b"", &["b"]), None);
    }

    #[test]
    fn new_roots_replace_only_those_of_their_origin() {
        let store = replaced(&replaced(&users_store(), Origin::Guest, &["old"]), Origin::Jdk, &["jdk"]);
        let store = replaced(&store, Origin::Guest, &["new"]);
        assert_eq!(certificates(&store), ["mine", "jdk", "new"].map(str::as_bytes));
        assert_eq!(replaced(&replaced(&store, Origin::Jdk, &[""; 0]), Origin::Guest, &[""; 0]), users_store());
    }

    #[test]
    fn a_pkcs12_store_gives_its_certificates() {
        let long = [&PKCS12_CERTIFICATE[..], b"\xa0\x82\x01\x04\x04\x82\x01\0", &[7; 256]].concat();
        let store = [&b"\x30\x80"[..], &long, b"attributes", &PKCS12_CERTIFICATE, b"\xa0\x03\x04\x01a"].concat();
        assert_eq!(certificates(&store), [&[7; 256][..], b"a"]);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn a_damaged_store_still_takes_the_roots(at in 0..100usize, byte: u8, length in 0..120usize) {
            let mut store = users_store();
            store.iter_mut().skip(at).take(1).for_each(|it| *it = byte);
            store.truncate(length);
            let store = replaced(&store, Origin::Guest, &["new"]);
            prop_assert_eq!(certificates_from(&store, Origin::Guest), [b"new"]);
        }
    }
}
