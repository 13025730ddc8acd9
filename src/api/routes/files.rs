//! A guest's files. Each request runs a command as the guest's user, so the host never reads a guest's path.

use super::{SandboxParam, ServerState, commands, fields};
use crate::extract::{InScopeSandbox, Query, Upload};
use crate::problem::{ApiResult, Code, Problem};
use crate::server::Server;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use sbx_base::size::Size;
use sbx_protocol::{AGENT_HOME, Exec};
use sbx_sandbox::Sandbox;
use sbx_sandbox::client::exec_stream::{Event, ExitInfo, Process};
use serde::{Deserialize, Serialize};
use std::io::{Read, Seek, Write};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

const MAX_FILE: Size = Size::mib(1024);
const MAX_PATH: usize = 4096;
const MAX_LISTING: usize = 16 << 20;
const MAX_ERRORS: usize = 4096;

/// The scripts exit with these, besides their tools' own statuses.
const MISSING: u8 = 44;
const NOT_A_FILE: u8 = 45;
const NOT_A_FOLDER: u8 = 46;
const PERMISSION_DENIED: u8 = 47;
const PRELUDE: &str = r#"p=$1; absent() { case $(LC_ALL=C ls -d "$p" 2>&1) in *denied) exit 47 ;; esac; exit 44; }; "#;
const READ: &str = r#"[ -e "$1" ] || absent; [ -f "$1" ] || exit 45; exec cat "$1""#;
const WRITE: &str =
    r#"[ ! -e "$1" ] || [ -f "$1" ] || exit 45; [ -d "${1%/*}/" ] || mkdir -p "${1%/*}"; exec cat >"$1""#;
const REMOVE: &str =
    r#"[ -e "$1" ] || [ -L "$1" ] || absent; [ ! -d "$1" ] || [ -L "$1" ] || exit 45; exec rm -f "$1""#;
/// No name holds a slash, so one can end each entry. An entry may vanish during the listing.
const LIST: &str = r#"[ -e "$1" ] || absent; [ -d "$1" ] || exit 46; cd "$1"; [ -r . ] || exit 47
find . -mindepth 1 -maxdepth 1 -exec stat -c '%f %s %n/' {} + || true"#;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GuestPath {
    /// In the guest: absolute, from `~`, or from its working folder. No part of it may be `..`.
    #[param(min_length = 1, max_length = 4096, pattern = r"^[^\x00]*$")]
    path: String,
}

#[derive(Debug, PartialEq, Serialize, ToSchema)]
pub struct FolderEntry {
    name: String,
    /// `file`, `folder`, `link` or `other`.
    kind: &'static str,
    size: u64,
}

impl GuestPath {
    fn check(&self) -> ApiResult<()> {
        if self.path.is_empty() || self.path.chars().count() > MAX_PATH || self.path.contains('\0') {
            let hint = format!("1 to {MAX_PATH} characters");
            return Err(Code::Malformed.because("the path is empty or too long, or has a NUL in it", hint));
        }
        crate::auth::check_path(&self.path)
    }

    /// `title` is what the audit log shows beside the path.
    async fn start(&self, server: &Arc<Server>, sandbox: &Sandbox, title: &str, script: &str) -> ApiResult<Process> {
        self.check()?;
        let path = match self.path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => format!("{AGENT_HOME}{rest}"),
            None if self.path.starts_with('/') => self.path.clone(),
            None => format!("./{}", self.path),
        };
        let command = ["sh", "-ec", &format!("{PRELUDE}{script}"), title, &path].map(Into::into).into();
        commands::start(server, sandbox, Exec { command, ..Exec::default() }, None).await
    }

    fn problem(&self, ending: ExitInfo, errors: &[u8]) -> Problem {
        let path = &self.path;
        let hint = "a command, which may use sudo";
        match ending.status {
            MISSING => Code::NotFound.because(format!("the sandbox has no {path:?}"), "list its folder"),
            NOT_A_FILE => Code::Conflict.because(format!("{path:?} is not a plain file"), hint),
            PERMISSION_DENIED => Code::Conflict.because(format!("cannot use {path:?}: Permission denied"), hint),
            NOT_A_FOLDER => Code::Conflict.because(format!("{path:?} is not a folder"), "read it as a file"),
            _ => {
                let stderr = sbx_base::text::printable(String::from_utf8_lossy(errors).trim());
                Code::Conflict.because(format!("cannot use {path:?}: {}", ending.problem.unwrap_or(&stderr)), hint)
            }
        }
    }

    async fn finish(&self, process: Process, input: impl Read) -> ApiResult<Vec<u8>> {
        let finished = process.finish(input, MAX_LISTING).await;
        if finished.ending.status != 0 {
            return Err(self.problem(finished.ending, &finished.errors));
        }
        if finished.is_truncated {
            return Err(Code::Conflict.because("the folder has too much in it to list", "a command"));
        }
        Ok(finished.output)
    }
}

fn entries(listing: &str) -> Vec<FolderEntry> {
    let entry = |line: &str| {
        let (about, name) = line.split_once(" ./")?;
        let (mode, size) = about.split_once(' ')?;
        // The type bits of a guest's mode.
        let kind = match u32::from_str_radix(mode, 16).ok()? & 0o170000 {
            0o100000 => "file",
            0o040000 => "folder",
            0o120000 => "link",
            _ => "other",
        };
        Some(FolderEntry { name: name.into(), kind, size: size.parse().ok()? })
    };
    // Each entry has two slashes: one before its name, and one after.
    let mut all = Vec::new();
    let mut start = 0;
    for (end, _) in listing.match_indices('/').skip(1).step_by(2) {
        all.extend(entry(listing[start..end].trim_start()));
        start = end + 1;
    }
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files", params(SandboxParam, GuestPath), responses(
    (status = 200, description = "Its content. The connection breaks if not all could be read", body = inline(fields::Bytes), content_type = "application/octet-stream"),
))]
pub async fn read_file(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Query(file): Query<GuestPath>,
) -> ApiResult<impl IntoResponse> {
    let mut process = file.start(&server, &sandbox, "read-file", READ).await?;
    let mut errors = Vec::new();
    let first = loop {
        match process.next().await {
            Some(Event::Output(data)) => break data,
            Some(Event::ErrorOutput(data)) => errors.extend(data.into_iter().take(MAX_ERRORS - errors.len())),
            Some(Event::Ended(ending)) if ending.status != 0 => return Err(file.problem(ending, &errors)),
            _ => break Vec::new(),
        }
    };
    let rest = stream::unfold(process, async |mut process| {
        let piece = match process.next().await? {
            Event::Output(data) => Ok(data),
            Event::Ended(ending) if ending.status != 0 => Err(std::io::Error::other("the file broke off")),
            _ => Ok(Vec::new()),
        };
        Some((piece, process))
    });
    // A browser must not take what a guest wrote for a page of the server's.
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))))
}

/// Write a file
///
/// Of up to 1 GiB. Missing folders are made. Nothing changes unless the whole body arrives.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/files", params(SandboxParam, GuestPath),
    request_body(content = inline(fields::Bytes), content_type = "application/octet-stream"),
    responses((status = 204, description = "It is written")),
)]
pub async fn write_file(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Query(file): Query<GuestPath>,
    body: Body,
) -> ApiResult<StatusCode> {
    file.check()?;
    let mut spool =
        tempfile::tempfile_in(&sandbox.folder).map_err(|error| server.unless_gone(&sandbox.name, error.into()))?;
    let mut upload = Upload::new(body, MAX_FILE);
    while let Some(data) = upload.next().await? {
        tokio::task::block_in_place(|| spool.write_all(&data))?;
    }
    spool.rewind()?;
    // In its own task, so that a client that disconnects now does not leave half a file.
    let write = async move {
        let process = file.start(&server, &sandbox, "write-file", WRITE).await?;
        file.finish(process, spool).await
    };
    tokio::spawn(write).await?.map(|_| StatusCode::NO_CONTENT)
}

/// Remove a file
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/files", params(SandboxParam, GuestPath), responses((status = 204, description = "It is gone")))]
pub async fn remove_file(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Query(file): Query<GuestPath>,
) -> ApiResult<StatusCode> {
    let process = file.start(&server, &sandbox, "remove-file", REMOVE).await?;
    file.finish(process, std::io::empty()).await.map(|_| StatusCode::NO_CONTENT)
}

/// List a folder
#[utoipa::path(get, path = "/v1/sandboxes/{name}/folders", params(SandboxParam, GuestPath), responses((status = 200, description = "In order of name", body = Vec<FolderEntry>)))]
pub async fn list_folder(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Query(file): Query<GuestPath>,
) -> ApiResult<axum::Json<Vec<FolderEntry>>> {
    let process = file.start(&server, &sandbox, "list-folder", LIST).await?;
    Ok(axum::Json(entries(&String::from_utf8_lossy(&file.finish(process, std::io::empty()).await?))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn any_name_is_listed_as_it_is(name in "[a é.\n0]{1,6}", noise in "[0-9a /.\né]{0,24}") {
            let listed = entries(&format!("81a4 7 ./{name}/\n41ed 0 ./\u{10ffff}/\n"));
            prop_assert_eq!(&listed[0], &FolderEntry { name, kind: "file", size: 7 });
            prop_assert_eq!((listed.len(), listed[1].kind), (2, "folder"));
            prop_assert!(entries(&noise).iter().all(|entry| !entry.name.contains('/')));
        }
    }
}
