//! Replaces the folder that a package was built in with the one that it is installed in.

use anyhow::{Result, ensure};
use memchr::memmem;

pub fn replace_in_text(content: &[u8], placeholder: &str, prefix: &str) -> Vec<u8> {
    let mut replaced = Vec::with_capacity(content.len());
    let mut done = 0;
    for found in memmem::find_iter(content, placeholder) {
        replaced.extend(&content[done..found]);
        replaced.extend(prefix.as_bytes());
        done = found + placeholder.len();
    }
    replaced.extend(&content[done..]);
    replaced
}

/// Every offset has to stay, so each C string that gets shorter is padded with zeros at its end.
pub fn replace_in_binary(content: &mut [u8], placeholder: &str, prefix: &str) -> Result<()> {
    ensure!(prefix.len() <= placeholder.len(), "it was built for a shorter path than {prefix}");
    let mut done = 0;
    while let Some(found) = memmem::find(&content[done..], placeholder.as_bytes()) {
        let start = done + found;
        done = memchr::memchr(0, &content[start..]).map_or(content.len(), |length| start + length);
        let mut string = replace_in_text(&content[start..done], placeholder, prefix);
        string.resize(done - start, 0);
        content[start..done].copy_from_slice(&string);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_c_string_keeps_its_end_and_its_neighbours_their_offsets() {
        let mut content = *b"a/build/lib:/build/x\0next\0/build";
        replace_in_binary(&mut content, "/build", "/opt").unwrap();
        assert_eq!(&content, b"a/opt/lib:/opt/x\0\0\0\0\0next\0/opt\0\0");
        assert!(replace_in_binary(&mut content, "/opt", "/longer").is_err());
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn text_is_replaced_as_by_the_standard_library(text in "(/b|/build|x|\0){0,12}") {
            let expected = text.replace("/build", "/o");
            prop_assert_eq!(replace_in_text(text.as_bytes(), "/build", "/o"), expected.as_bytes());
            let mut binary = text.into_bytes();
            replace_in_binary(&mut binary, "/build", "/o").unwrap();
            binary.retain(|byte| *byte != 0);
            prop_assert_eq!(binary, expected.replace('\0', "").into_bytes());
        }
    }
}
