//! The clipboard, through AppleScript, since `pbpaste` prints only text.

/// A shell command that prints the clipboard's image as PNG, or else nothing. AppleScript gives `«data PNGf89504E…»`.
pub const PRINT_IMAGE: &str = "/usr/bin/osascript -e 'the clipboard as «class PNGf»' \
    | LC_ALL=C /usr/bin/sed 's/.*PNGf//; s/[^0-9A-F]*$//' | /usr/bin/xxd -r -p";
