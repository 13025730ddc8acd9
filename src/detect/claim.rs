//! What each file says about a tool, and how those claims combine into one version.

use crate::project::Place;
use crate::{Detected, KNOWN_TOOLS, Service, Tool, ToolSpec, VersionReq, one_line};

const MAX_NOTES: usize = 12;
const MAX_NOTE_CHARS: usize = 240;
/// Each tool, and what it runs on.
const RUNTIMES: &[(&str, &str)] = &[
    ("npm", "node"),
    ("pnpm", "node"),
    ("yarn", "node"),
    ("uv", "python"),
    ("poetry", "python"),
    ("pdm", "python"),
    ("pipenv", "python"),
    ("maven", "java"),
    ("gradle", "java"),
    ("elixir", "erlang"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strength {
    /// The version to use, as in `.nvmrc`. The nearest folder's hides those above it.
    Pin,
    /// The versions that work, as in `requires-python`.
    Range,
    /// The same, but it does not say that the tool is used, as in `engines.yarn`.
    IfUsed,
    /// The best guess if nothing speaks against it, as from a lock file's format.
    Hint,
}

#[derive(Clone)]
pub struct Claim {
    pub tool: &'static str,
    pub version: VersionReq,
    pub strength: Strength,
    pub place: Place,
    pub file: String,
}

impl Claim {
    /// A lower one wins a conflict.
    fn rank(&self) -> u8 {
        match (self.strength, self.place) {
            (Strength::Pin, Place::Top(_)) => 0,
            (Strength::Range | Strength::IfUsed, Place::Top(_)) => 1,
            (Strength::Range | Strength::IfUsed, Place::Member) => 2,
            (Strength::Pin, Place::Member) => 3,
            (Strength::Hint, _) => 4,
        }
    }
}

#[derive(Default)]
pub struct Findings {
    /// From the nearest folder first.
    pub claims: Vec<Claim>,
    pub has_compose_file: bool,
    pub services: Vec<Service>,
    pub docker: Option<String>,
    notes: Vec<String>,
    omitted_notes: usize,
}

impl Findings {
    pub fn note(&mut self, note: &str) {
        let note: String = one_line(note).chars().take(MAX_NOTE_CHARS).collect();
        if self.notes.contains(&note) {
            return;
        }
        if self.notes.len() < MAX_NOTES {
            self.notes.push(note);
        } else {
            self.omitted_notes += 1;
        }
    }

    pub fn resolve(mut self) -> Detected {
        let mut claims = std::mem::take(&mut self.claims);
        for (tool, runtime) in RUNTIMES {
            if let Some(claim) = claims.iter().find(|claim| claim.tool == *tool && claim.strength != Strength::IfUsed) {
                let version = VersionReq::any();
                claims.push(Claim { tool: runtime, version, strength: Strength::Hint, ..claim.clone() });
            }
        }
        claims.sort_by_key(Claim::rank);
        let claims_of = |tool: &str| Vec::from_iter(claims.iter().filter(|claim| claim.tool == tool));
        let tools = KNOWN_TOOLS.iter().filter_map(|tool| self.combine(&claims_of(tool))).collect();
        if self.omitted_notes > 0 {
            self.notes.push(format!("{} more notes on the project's files are left out", self.omitted_notes));
        }
        Detected { tools, services: self.services, docker: self.docker, notes: self.notes }
    }

    /// Narrows the version by each of one tool's `claims` in turn, and passes over those that would leave none.
    fn combine(&mut self, claims: &[&Claim]) -> Option<Tool> {
        let mut source = *claims.iter().find(|claim| claim.strength != Strength::IfUsed)?;
        let top_pin = claims.first().filter(|claim| claim.rank() == 0);
        let mut version = VersionReq::any();
        for claim in claims {
            let is_overridden = claim.strength == Strength::Pin && top_pin.is_some_and(|pin| pin.place != claim.place);
            match version.intersection(&claim.version).filter(VersionReq::is_storable) {
                _ if is_overridden && claim.place != Place::Member => {}
                Some(narrower) if !is_overridden => {
                    if version.is_any() && !narrower.is_any() {
                        source = claim;
                    }
                    version = narrower;
                }
                None if claim.strength != Strength::Hint => self.note(&format!(
                    "`{}` asks for {}@{}, but sbx follows `{}`, which asks for {}",
                    claim.file, claim.tool, claim.version, source.file, source.version
                )),
                _ => {}
            }
        }
        Some(Tool { spec: ToolSpec { name: source.tool.into(), version }, file: source.file.clone() })
    }
}
