//! The kinds of registry that a rule can name, such as `@npm`.

/// A package registry, named by its ecosystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Apt,
    Npm,
    Pypi,
    Cargo,
    Go,
    Maven,
    Docker,
    Conda,
    Gems,
}

const REGISTRIES: [(&str, Group); 9] = [
    ("apt", Group::Apt),
    ("npm", Group::Npm),
    ("pypi", Group::Pypi),
    ("cargo", Group::Cargo),
    ("go", Group::Go),
    ("maven", Group::Maven),
    ("docker", Group::Docker),
    ("conda", Group::Conda),
    ("gems", Group::Gems),
];

impl Group {
    pub fn name(self) -> &'static str {
        REGISTRIES[self as usize].0
    }

    pub fn all() -> impl Iterator<Item = Self> {
        REGISTRIES.into_iter().map(|(_, group)| group)
    }
}
