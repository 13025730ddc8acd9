//! Debian's `Field: value` paragraphs.

#[derive(Clone, Copy, Debug)]
pub struct Stanza<'a>(pub &'a str);

impl<'a> Stanza<'a> {
    pub fn all(text: &'a str) -> impl Iterator<Item = Self> {
        text.split("\n\n").filter(|text| !text.trim().is_empty()).map(Self)
    }

    /// A field with its continuation lines; empty if there is none.
    pub fn get(self, name: &str) -> &'a str {
        let mut rest = self.0;
        loop {
            if let Some(value) = rest.strip_prefix(name).and_then(|rest| rest.strip_prefix(':')) {
                let ends = |(at, _): &(usize, &str)| !value[at + 1..].starts_with([' ', '\t']);
                return value[..value.match_indices('\n').find(ends).map_or(value.len(), |(at, _)| at)].trim();
            }
            match rest.split_once('\n') {
                Some((_, next)) => rest = next,
                None => return "",
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]

        #[test]
        fn every_field_reads_back(fields in prop::collection::btree_map("[A-C]{1,2}", "[a-cé:]{1,4}(\n [A-C:]{1,4}){0,2}", 1..5)) {
            let text: String = fields.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
            for (name, value) in &fields {
                prop_assert_eq!(Stanza(&text).get(name), value);
            }
            prop_assert_eq!(Stanza(&text).get("D"), "");
        }
    }
}
