//! `sbx create`.

use super::policy::package::PACKAGES;
use crate::software_args::{SoftwareArgs, TOOLS};
use crate::{Ui, parse};
use anyhow::Result;
use clap::ValueHint;
use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use sbx_base::arch::Arch;
use sbx_base::size::Size;
use sbx_base::time::HumanDuration;
use sbx_kit::{Auth, Kit};
use sbx_net::{HostOverride, PortMapping};
use sbx_packages::{PackageGlob, PackageRules};
use sbx_policy::{Push, Target, TokenCount};
use sbx_sandbox::model::env_vars;
use sbx_sandbox::{
    Context, CreateOptions, GuardOptions, Limits, ModelName, ModelOptions, Name, Purpose, RunningSandbox, ServerUrl,
    check_disk_size, network_rules,
};
use sbx_vmm::BackendChoice;
use std::path::{Path, PathBuf};

const WORKSPACE: &str = "Workspace";
const LIMITS: &str = "Limits";
const NETWORK: &str = "Network";

/// Create and start a sandbox without running its agent, and print its name
#[derive(clap::Args)]
#[group(id = "sandbox")]
pub struct Args {
    /// An agent, as in claude or claude@VERSION; a kit's path or URL; or the name of a sandbox [default: `agent` in sbx.toml]
    #[arg(value_parser = AgentParser)]
    agent: Option<String>,
    /// Folders to share, as HOST[:TARGET][:ro]. The first is the working folder, or with --clone, may be a URL [default: .]
    #[arg(value_name = "PATH", value_hint = ValueHint::DirPath)]
    paths: Vec<String>,
    /// The sandbox's name [default: AGENT-FOLDER]
    #[arg(long, value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Make a fresh sandbox, and remove it at the end
    #[arg(long)]
    rm: bool,
    /// Make a fresh clone for one task, with a name of its own. Only that name leads back to it
    #[arg(long, conflicts_with_all = ["direct", "from"])]
    new: bool,
    /// Set an environment variable in the guest. A bare name takes its value from yours
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Set the environment variables in this file
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The guest's CPUs [default: half of the host's, at least 2]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    cpus: Option<u32>,
    /// The guest's memory, such as 4g [default: a quarter of the host's, from 2g to 8g]
    #[arg(short, long, value_name = "SIZE", value_parser = parse::<Size>, help_heading = LIMITS)]
    memory: Option<Size>,
    /// The size of the guest's own disk. It can be grown later [default: 20g]
    #[arg(long, value_name = "SIZE", value_parser = parse::<Size>, help_heading = LIMITS)]
    disk: Option<Size>,
    /// Stop the sandbox this long after each run begins. 0 is never
    #[arg(long, value_name = "TIME", value_parser = parse::<HumanDuration>, help_heading = LIMITS)]
    timeout: Option<HumanDuration>,
    /// Pause it once nobody has used it for this long. 0 is never [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = parse::<HumanDuration>, help_heading = LIMITS)]
    idle: Option<HumanDuration>,
    /// The most that it may ever write to shared folders
    #[arg(long, value_name = "SIZE", value_parser = parse::<Size>, help_heading = LIMITS)]
    max_write: Option<Size>,
    /// The most that it may ever send to the network
    #[arg(long, value_name = "SIZE", value_parser = parse::<Size>, help_heading = LIMITS)]
    max_upload: Option<Size>,
    /// Refuse model requests once it has used this many tokens, in and out, such as 500k or 20m
    #[arg(long, value_name = "N", value_parser = parse::<TokenCount>, help_heading = LIMITS)]
    max_tokens: Option<TokenCount>,
    /// A note on the sandbox, for `sbx ls --label`
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::ls::label)]
    label: Vec<(String, String)>,
    /// Make a new sandbox from this snapshot, with its running processes
    #[arg(long, value_name = "SNAPSHOT", value_parser = parse::<Name>, conflicts_with = "template")]
    from: Option<Name>,
    /// Start with the tools of this template
    #[arg(short, long, value_parser = parse::<Name>, conflicts_with = "image")]
    template: Option<Name>,
    #[command(flatten)]
    software: SoftwareArgs,
    /// Only these of the servers in `sbx mcp ls`, or `none` [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = TOOLS)]
    mcp: Vec<String>,
    /// Boot the guest, instead of restoring one that has booted
    #[arg(long)]
    cold: bool,
    /// The guest's architecture, amd64 or arm64. The one that is not the host's is emulated [default: $SBX_ARCH, or the host's]
    #[arg(long, value_parser = parse::<Arch>)]
    arch: Option<Arch>,
    /// The backend that runs the VM [default: $SBX_BACKEND, or auto]
    #[arg(long, ignore_case = true)]
    backend: Option<BackendChoice>,
    /// Where the agent's credential lives [default: key if there is one]
    #[arg(long, ignore_case = true)]
    auth: Option<Auth>,
    /// Use a model on your own server, such as Ollama at http://localhost:11434. --auth goes back to the agent's provider
    #[arg(long, value_name = "URL", value_parser = parse::<ServerUrl>, conflicts_with = "auth")]
    model_server: Option<ServerUrl>,
    /// Which of that server's models [default: its only one]
    #[arg(long, value_name = "NAME", value_parser = parse::<ModelName>, conflicts_with = "auth")]
    model: Option<ModelName>,
    /// That model's context window, in tokens [default: what the server says, or 64k]
    #[arg(long, value_name = "N", value_parser = parse::<TokenCount>, conflicts_with = "auth")]
    model_context: Option<TokenCount>,
    /// For an untrusted repository: a clone, without its sbx.toml, hooks or MCP servers, and no secret but the model's
    #[arg(long, conflicts_with_all = ["direct", "allow_push", "ssh_agent"])]
    untrusted: bool,
    /// A preset (deny-all, agent-only, balanced or allow-all), or a file like policy.toml, whose rules are copied
    #[arg(long, value_name = "PRESET|FILE", help_heading = NETWORK)]
    policy: Option<String>,
    /// Allow host, host:port, *.domain, **.domain, an IP address, a CIDR range, ** or a group such as @npm
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = parse::<Target>, help_heading = NETWORK)]
    allow_network: Vec<Target>,
    /// Deny hosts, written as for --allow-network. A deny always wins
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = parse::<Target>, help_heading = NETWORK)]
    deny_network: Vec<Target>,
    /// Connect to this address for HOST. It allows nothing, and TLS is still verified for HOST
    #[arg(long, value_name = "HOST=ADDR:PORT", value_parser = parse::<HostOverride>, help_heading = NETWORK)]
    add_host: Vec<HostOverride>,
    /// Allow pushes to these branches, as in 'owner/name:agent/*', and opening a pull request
    #[arg(long, value_name = "REPO:GLOB", value_parser = parse::<Push>, help_heading = NETWORK)]
    allow_push: Vec<Push>,
    /// Publish a port on loopback, as [[HOST_IP:]HOST_PORT:]PORT
    #[arg(short, long, value_name = "SPEC", value_parser = parse::<PortMapping>, help_heading = NETWORK)]
    publish: Vec<PortMapping>,
    /// Let the guest list the keys of your SSH agent, and sign with them
    #[arg(long, overrides_with = "no_ssh_agent", help_heading = NETWORK)]
    ssh_agent: bool,
    /// Turn off --ssh-agent
    #[arg(long, help_heading = NETWORK)]
    no_ssh_agent: bool,
    /// Refuse intercepted requests that carry something shaped like a private key or a token
    #[arg(long, help_heading = NETWORK)]
    refuse_credentials: bool,
    #[command(flatten)]
    packages: super::policy::package::Settings,
    /// Allow ECOSYSTEM:NAME, though no lock file has it; with @VERSION, though it is under --min-age
    #[arg(long, value_name = "PACKAGE", value_delimiter = ',', value_parser = parse::<PackageGlob>, help_heading = PACKAGES)]
    allow_package: Vec<PackageGlob>,
    /// Deny ECOSYSTEM:NAME[@VERSION], in which * is any text
    #[arg(long, value_name = "PACKAGE", value_delimiter = ',', value_parser = parse::<PackageGlob>, help_heading = PACKAGES)]
    deny_package: Vec<PackageGlob>,
    /// Work in a private clone of the committed history. Your folder is not shared
    #[arg(long, overrides_with = "direct", help_heading = WORKSPACE)]
    clone: bool,
    /// Work in the folder itself, even if config.toml says to clone
    #[arg(long, help_heading = WORKSPACE)]
    direct: bool,
    /// Start the clone at this branch, tag or commit
    #[arg(long = "ref", value_name = "REF", help_heading = WORKSPACE)]
    wanted_ref: Option<String>,
    /// Bring your uncommitted changes to tracked files into the clone
    #[arg(long, help_heading = WORKSPACE)]
    include_changes: bool,
    /// Hide these files from the guest, as .env files and private keys are
    #[arg(long, value_name = "GLOB", help_heading = WORKSPACE)]
    mask: Vec<String>,
    /// Show these files, though they would be hidden
    #[arg(long, value_name = "GLOB", help_heading = WORKSPACE)]
    unmask: Vec<String>,
    /// Give the guest its own copy of these, as of a git-ignored node_modules
    #[arg(long, value_name = "GLOB", help_heading = WORKSPACE)]
    guest_only: Vec<String>,
    /// Share these, though the guest would have its own copy
    #[arg(long, value_name = "GLOB", help_heading = WORKSPACE)]
    share: Vec<String>,
    /// Let changes to git hooks, editor settings and the like land at once
    #[arg(long, overrides_with = "guard", help_heading = WORKSPACE)]
    no_guard: bool,
    /// Turn off --no-guard, and hold such changes again
    #[arg(long, help_heading = WORKSPACE)]
    guard: bool,
    /// The most old content that undo keeps of one run [default: 8g]
    #[arg(long, value_name = "SIZE", value_parser = parse::<Size>, help_heading = WORKSPACE)]
    undo_limit: Option<Size>,
}

/// Lists the built-in agents in help and completions, but accepts any value.
#[derive(Clone)]
pub struct AgentParser;

impl TypedValueParser for AgentParser {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Kit::agents().map(PossibleValue::new)))
    }
}

impl Args {
    pub fn with_boot_flags<'a>(&self, ctx: Context<'a>) -> Context<'a> {
        ctx.with_boot_flags(self.backend, self.cold).with_arch(self.arch)
    }

    pub fn find_or_create(self, ctx: &Context<'_>, purpose: Purpose, is_detached: bool) -> Result<RunningSandbox> {
        sbx_sandbox::create::find_or_create(ctx, self.into_options(is_detached)?, purpose)
    }

    pub fn into_options(self, is_detached: bool) -> Result<CreateOptions> {
        let mut rules = network_rules(
            self.policy.as_deref(),
            Path::new(""),
            &self.allow_network,
            &self.allow_push,
            &self.deny_network,
        )?;
        rules.refuse_credentials |= self.refuse_credentials;
        rules.packages.join(PackageRules {
            allow: self.allow_package,
            deny: self.deny_package,
            ..self.packages.rules()
        });
        Ok(CreateOptions {
            agent: self.agent,
            kits: self.software.into(),
            mcp: self.mcp,
            paths: self.paths,
            name: self.name,
            ephemeral: self.rm,
            is_task: self.new,
            env: env_vars::collect(crate::env(), &self.env_file, &self.env)?,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk.map(check_disk_size).transpose()?,
            limits: Limits {
                timeout: self.timeout,
                idle: self.idle,
                max_write: self.max_write,
                max_upload: self.max_upload,
                max_tokens: self.max_tokens,
            },
            labels: self.label,
            snapshot: self.from,
            template: self.template,
            is_detached,
            auth: self.auth,
            model: ModelOptions { server: self.model_server, model: self.model, context: self.model_context },
            rules,
            untrusted: self.untrusted,
            ports: self.publish,
            ssh_agent: (self.ssh_agent || self.no_ssh_agent).then_some(self.ssh_agent),
            add_host: self.add_host,
            clone: (self.clone || self.direct).then_some(self.clone),
            wanted_ref: self.wanted_ref,
            include_changes: self.include_changes,
            guard: GuardOptions {
                guard: (self.guard || self.no_guard).then_some(self.guard),
                mask: self.mask,
                unmask: self.unmask,
                guest_only: self.guest_only,
                share: self.share,
                undo_limit: self.undo_limit,
            },
            ..CreateOptions::default()
        })
    }
}

pub fn run(ui: &Ui, ctx: Context<'_>, args: Args) -> Result<u8> {
    let ctx = &args.with_boot_flags(ctx);
    let created = args.find_or_create(ctx, Purpose::Create, false)?;
    ui.line(created.sandbox.name)?;
    Ok(0)
}
