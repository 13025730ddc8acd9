//! A Python index's listing of a project, in JSON or in HTML.

use anyhow::{Context, Result, ensure};
use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use serde_json::{Map, Value, json};
use url::Url;

use super::listing::{Listing, Page, Release};
use super::url_path;
use crate::{Digest, Ecosystem, PackageName};

pub const JSON: &str = "application/vnd.pypi.simple.v1+json";
/// The version of a link that leads to no known kind of file.
pub const UNKNOWN: &str = "unknown";
/// Only JSON is sure to have dates.
pub const JSON_FIRST: &str =
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01";

/// The project in one of Python's requirements.
pub fn requirement(line: &str) -> Option<PackageName> {
    let line = line.trim_start();
    let (name, rest) =
        line.split_at(line.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).unwrap_or(line.len()));
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !rest.starts_with([':', '/', '+']);
    PackageName::new(Ecosystem::Pypi, name).filter(|_| is_plain)
}

pub fn is_json(text: &[u8]) -> bool {
    text.trim_ascii_start().starts_with(b"{")
}

/// Whether a client that `accepts` this cannot read HTML.
pub fn takes_only_json(accepts: &str) -> bool {
    accepts.trim() == JSON
}

/// Each `<a>` tag, with where it is in the text.
fn anchors(html: &str) -> impl Iterator<Item = StartTag<usize>> {
    Tokenizer::new_with_emitter(html, DefaultEmitter::<usize>::new_with_span()).filter_map(|token| match token {
        Ok(Token::StartTag(tag)) if tag.name == b"a" => Some(tag),
        _ => None,
    })
}

fn attribute(anchor: &StartTag<usize>, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(anchor.attributes.get(name.as_bytes())?).into())
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// From `NAME=HEX`.
fn digest(text: &str) -> Option<Digest> {
    text.split_once('=').and_then(|(name, hex)| Digest::from_hex(name, hex))
}

fn strongest(hashes: &Value) -> Option<Digest> {
    hashes.as_object()?.iter().filter_map(|(name, hex)| Digest::from_hex(name, hex.as_str()?)).max()
}

fn metadata(file: &Value) -> &Value {
    ["core-metadata", "dist-info-metadata"].iter().find_map(|name| file.get(name)).unwrap_or(&Value::Null)
}

/// Whether the index serves the metadata of this `file` apart from it.
pub fn has_metadata(file: &Value) -> bool {
    metadata(file).is_object() || metadata(file) == true
}

fn file_name(url: &str) -> String {
    let last = url.split(['#', '?']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    percent_encoding::percent_decode_str(last).decode_utf8_lossy().into()
}

/// An old source archive may have a dash in its version, which only its project's name tells apart.
fn version(name: &PackageName, url: &str) -> String {
    url_path::python_file(&file_name(url)).map_or(UNKNOWN.into(), |found| {
        let rest = found.name.as_str().strip_prefix(name.as_str()).and_then(|rest| rest.strip_prefix('-'));
        rest.map_or(found.version.clone(), |start| format!("{}-{}", start.replace('-', "."), found.version))
    })
}

pub fn parse(name: &PackageName, text: &[u8]) -> Result<Listing> {
    let release = |url: String, listed: Option<Digest>, metadata, time: Option<&str>| Release {
        version: version(name, &url),
        digest: listed.or_else(|| digest(url.rsplit_once('#')?.1)),
        published: time.and_then(|time| time.parse().ok()),
        url,
        metadata,
    };
    let releases = if is_json(text) {
        let project: Value = serde_json::from_slice(text)?;
        let file = |file: &Value| {
            let url = file["url"].as_str().context("a file has no URL")?.into();
            Ok(release(url, strongest(&file["hashes"]), strongest(metadata(file)), file["upload-time"].as_str()))
        };
        project["files"].as_array().context("it has no list of files")?.iter().map(file).collect::<Result<_>>()?
    } else {
        let html = str::from_utf8(text).ok().context("it is not text")?;
        ensure!(html.contains('<') || html.trim().is_empty(), "it is neither JSON nor HTML");
        let anchor = |tag: StartTag<usize>| {
            let get = |name| attribute(&tag, name);
            let metadata =
                get("data-core-metadata").or_else(|| get("data-dist-info-metadata")).and_then(|text| digest(&text));
            release(get("href").unwrap_or_default(), None, metadata, get("data-upload-time").as_deref())
        };
        anchors(html).map(anchor).collect()
    };
    Ok(Listing { releases, needs: Vec::new() })
}

/// The file that an anchor stands for, as a listing in JSON has it.
fn file_of_anchor(anchor: &StartTag<usize>) -> Value {
    let get = |name| attribute(anchor, name);
    let hashes = |pair: &str| pair.split_once('=').map(|(name, hex)| json!({ name: hex }));
    let href = get("href").unwrap_or_default();
    let (url, fragment) = href.split_once('#').unwrap_or((&href, ""));
    let metadata = get("data-core-metadata").or_else(|| get("data-dist-info-metadata"));
    let fields = [
        ("filename", Some(file_name(url).into())),
        ("url", Some(url.into())),
        ("hashes", hashes(fragment).or(Some(json!({})))),
        ("requires-python", get("data-requires-python").map(Into::into)),
        ("core-metadata", metadata.map(|text| hashes(&text).unwrap_or((text == "true").into()))),
        ("upload-time", get("data-upload-time").map(Into::into)),
        ("yanked", get("data-yanked").map(|reason| if reason.is_empty() { true.into() } else { reason.into() })),
    ];
    Map::from_iter(fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))).into()
}

/// Either form of the listing at `url`, as JSON with absolute URLs. Its files are in the order of [`parse`]'s releases.
pub fn to_json(name: &PackageName, text: &[u8], url: &Url) -> Result<Value> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut project = if is_json(text) {
        serde_json::from_slice(text)?
    } else {
        let files = Vec::from_iter(anchors(str::from_utf8(text)?).map(|anchor| file_of_anchor(&anchor)));
        json!({ "meta": { "api-version": "1.0" }, "name": name.as_str(), "files": files })
    };
    for link in files(&mut project)?.iter_mut().filter_map(|file| file.get_mut("url")) {
        if let Some(absolute) = link.as_str().and_then(|link| url.join(link).ok()) {
            *link = absolute.as_str().into();
        }
    }
    Ok(project)
}

pub fn files(project: &mut Value) -> Result<&mut Vec<Value>> {
    project.get_mut("files").and_then(Value::as_array_mut).context("it has no list of files")
}

/// Marks each file for which there is a reason as yanked.
pub fn yank(files: &mut [Value], reasons: &[Option<String>]) {
    for (file, reason) in files.iter_mut().zip(reasons) {
        if let (Some(file), Some(reason)) = (file.as_object_mut(), reason) {
            file.insert("yanked".into(), reason.as_str().into());
        }
    }
}

/// For a client that reads nothing else.
fn html(files: &[Value]) -> String {
    let anchor = |file: &Value| {
        let pair = |digest: Digest| digest.to_string().replace(':', "=");
        let url = file["url"].as_str().unwrap_or_default();
        let hash = strongest(&file["hashes"]).map(pair);
        let attributes = [
            ("href", Some(hash.filter(|_| !url.contains('#')).map_or(url.into(), |hash| format!("{url}#{hash}")))),
            ("data-requires-python", file["requires-python"].as_str().map(Into::into)),
            ("data-core-metadata", strongest(metadata(file)).map(pair)),
            ("data-yanked", file["yanked"].as_str().map(Into::into).or((file["yanked"] == true).then(String::new))),
        ];
        let attributes =
            attributes.into_iter().filter_map(|(name, value)| Some(format!(" {name}=\"{}\"", escaped(&value?))));
        format!("<a{}>{}</a>\n", String::from_iter(attributes), escaped(file["filename"].as_str().unwrap_or_default()))
    };
    format!("<!DOCTYPE html>\n<html><body>\n{}</body></html>\n", String::from_iter(files.iter().map(anchor)))
}

/// `html`, with each anchor for which there is a reason marked as yanked.
fn yank_in_html(html: &str, reasons: &[Option<String>]) -> Result<String> {
    let mut page = String::with_capacity(html.len());
    let mut copied = 0;
    for (anchor, reason) in anchors(html).zip(reasons) {
        let Some(reason) = reason else { continue };
        let up_to_end = html.get(copied..anchor.span.end).and_then(|text| text.strip_suffix('>'));
        page += up_to_end.context("a link has no end")?.trim_end_matches('/');
        page += &format!(" data-yanked=\"{}\">", escaped(reason));
        copied = anchor.span.end;
    }
    Ok(page + &html[copied..])
}

/// A client passes over a yanked file, unless it was asked for that very version, and then it shows the reason.
pub fn withhold(text: &[u8], reasons: &[Option<String>], takes_json: bool) -> Result<Page> {
    if !is_json(text) {
        return Ok(Page {
            content_type: "text/html".into(),
            text: yank_in_html(str::from_utf8(text)?, reasons)?.into(),
        });
    }
    let mut project: Value = serde_json::from_slice(text)?;
    let files = files(&mut project)?;
    yank(files, reasons);
    Ok(match takes_json {
        true => Page { content_type: JSON.into(), text: serde_json::to_vec(&project)? },
        false => Page { content_type: "text/html".into(), text: html(files).into() },
    })
}
