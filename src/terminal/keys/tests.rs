use super::*;
use proptest::prelude::*;

fn meanings(input: impl AsRef<[u8]>) -> Vec<Meaning> {
    Vec::from_iter(Decoder::default().feed(input.as_ref()).iter().map(|token| token.meaning))
}

#[test]
fn the_escape_key_is_read_under_every_keyboard_protocol() {
    for input in ["\x1d", "\x1b[93;5u", "\x1b[93;197:1u", "\x1b[1098::93;5u", "\x1b[27;5;93~", "\x1b[221;27;29;1;8;1_"]
    {
        assert_eq!(meanings(input), [Meaning::Press(Key::Ctrl(']'))], "{input:?}");
    }
    for input in ["\x1b[93;5:2u", "\x1b[93;5:3u", "\x1b[221;27;29;0;8;1_"] {
        assert_eq!(meanings(input), [Meaning::RepeatOrRelease(Key::Ctrl(']'))], "{input:?}");
    }
    assert_eq!(meanings("\x1b[93;7u\x1b[93u"), [Key::Other, Key::Char(']')].map(Meaning::Press));
}

#[test]
fn a_key_after_one_that_starts_like_a_sequence_is_not_lost() {
    for input in ["\x1b\x1d", "\x1b]\x1d", "\x1b[\x1d", "\x1bP\x1b[93;5u", "\x1bO\x1d"] {
        assert_eq!(meanings(input).last(), Some(&Meaning::Press(Key::Ctrl(']'))), "{input:?}");
    }
}

#[test]
fn the_config_takes_a_key_however_it_is_spelt() {
    for text in ["ctrl-a", "Ctrl+A", " ^a ", "C-a"] {
        assert_eq!(text.parse::<EscapeKey>().unwrap().to_string(), "Ctrl-A");
    }
    for text in ["", "a", "ctrl-", "ctrl-m", "ctrl-[", "ctrl-é", "f1"] {
        assert!(text.parse::<EscapeKey>().is_err(), "{text}");
    }
}

/// What terminals send without a key being pressed, with any numbers.
fn report() -> impl Strategy<Value = Vec<u8>> {
    let text = prop_oneof![
        "\x1b\\[(93|27|[0-9]{1,3});(5|[0-9]{1,3})(R|;93t|;93x|n)",
        "\x1b\\[[?>](93|[0-9]{1,4})(;5)?(u|c|m|n|\\$y|;93S)",
        "\x1b\\[<[0-9]{1,2};93;5[mM]",
        "\x1b\\[[IO]",
        "\x1b\\](4;93|10|11);[ -~]{0,9}(\x07|\x1b\\\\)",
        "\x1bP>\\|[ -~]{0,9}\x1b\\\\",
        "\x1b\\[200~(\x1d|a|\x1b\\[93;5u|\x1b\\[20){0,5}\x1b\\[201~",
    ];
    let mouse = any::<[u8; 3]>().prop_map(|bytes| [b"\x1b[M", &bytes.map(|byte| byte & 0x7f)[..]].concat());
    prop_oneof![7 => text.prop_map(String::into_bytes), 1 => mouse]
}

proptest! {
    #![proptest_config(sbx_testing::seeded(3000))]
    #[test]
    fn no_report_or_paste_has_a_key_in_it_however_it_is_split(
        reports in prop::collection::vec(report(), 1..5),
        size in 1usize..9,
    ) {
        let mut decoder = Decoder::default();
        for part in reports.concat().chunks(size) {
            for token in decoder.feed(part) {
                prop_assert!(matches!(token.meaning, Meaning::Report | Meaning::Paste), "{token:?}");
            }
        }
        prop_assert_eq!(decoder.feed(b"\x1d")[0].meaning, Meaning::Press(Key::Ctrl(']')));
    }

    #[test]
    fn every_byte_is_in_one_token(
        input in prop::collection::vec(prop_oneof![any::<u8>(), prop::sample::select(&b"\x1b[]M;0~u"[..])], 0..40),
        size in 1usize..9,
    ) {
        let mut decoder = Decoder::default();
        let mut tokens = Vec::from_iter(input.chunks(size).flat_map(|part| decoder.feed(part)));
        tokens.push(decoder.flush());
        prop_assert_eq!(Vec::from_iter(tokens.into_iter().flat_map(|token| token.bytes)), input);
    }
}
