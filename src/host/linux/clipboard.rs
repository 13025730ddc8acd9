//! The desktop's clipboard, under Wayland or X11.

/// A shell command that prints the clipboard's image as PNG, or else nothing.
pub const PRINT_IMAGE: &str =
    "timeout 5 wl-paste --type image/png || timeout 5 xclip -selection clipboard -target image/png -out";
