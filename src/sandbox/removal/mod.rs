//! Removes sandboxes, and keeps what they leave in the trash.

pub mod make_room;
pub mod remove;
pub mod sweep;
pub mod trash;
