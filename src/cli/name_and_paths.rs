//! The arguments of the commands that act on some of a sandbox's files: `[NAME] [PATH]... [-- PATH...]`.

use crate::{Ui, default_name};
use anyhow::Result;
use sbx_base::text::shell_word;
use sbx_sandbox::{Sandbox, Spec};
use std::path::{Path, PathBuf};

#[derive(clap::Args, Default)]
pub struct NameAndPaths {
    /// The sandbox, which may have been removed [default: this folder's]
    #[arg(value_parser = clap::builder::OsStringValueParser::new())]
    name: Option<std::ffi::OsString>,
    /// Only these files, or folders that hold them [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The files or folders, when no name comes before them
    #[arg(last = true, value_name = "PATH")]
    last_paths: Vec<PathBuf>,
}

impl NameAndPaths {
    /// `command` is for the hint, in case the first word is a path.
    pub fn sandbox(&self, ui: &Ui, command: &str) -> Result<Sandbox> {
        let store = crate::store()?;
        let Some(word) = self.name.as_ref().map(|word| word.to_string_lossy()) else {
            return store.get(&default_name::or_here(ui, None)?);
        };
        let instead = format!("sbx {command} -- {}", shell_word(&word));
        default_name::find_first_word(&word, |name| store.get_or_removed(name), "a path", &instead)
    }

    pub fn typed(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths.iter().chain(&self.last_paths)
    }

    /// The host's path for each that was typed. A file in the current folder wins over one that `sbx diff` lists by that
    /// name, whether or not it `is_known`.
    pub fn locate(&self, spec: &Spec, is_known: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
        let locate = |typed: &PathBuf| {
            let find = |is_meant: &dyn Fn(&Path) -> bool| {
                spec.locate(crate::env().current_dir.as_deref(), std::slice::from_ref(typed), is_meant).ok()?.pop()
            };
            find(&|path| is_known(path) || path.symlink_metadata().is_ok())
                .or_else(|| find(&|_| true))
                .unwrap_or_else(|| typed.clone())
        };
        self.typed().map(locate).collect()
    }

    /// The same, if each is known. The error is one that is not, as it was typed.
    pub fn locate_known(&self, spec: &Spec, is_known: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>, &PathBuf> {
        let paths = self.locate(spec, &is_known);
        let unknown = self.typed().zip(&paths).find(|(_, path)| !is_known(path)).map(|(typed, _)| typed);
        unknown.map_or(Ok(paths), Err)
    }
}
