//! Looks users up in the image's own files: init's C library is not the image's, and cannot load its NSS modules.

use anyhow::{Result, anyhow};

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

impl User {
    /// `wanted` is `user` or `user:group`, each a name or a number.
    pub fn find(wanted: &str) -> Result<Self> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        Self::find_in(wanted, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn find_in(wanted: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (name, group) = wanted.split_once(':').map_or((wanted, None), |(name, group)| (name, Some(group)));
        let mut user = match entry(passwd, name).as_deref() {
            Some(&[name, _, uid, gid, _, home, shell]) => Self::new(name, uid.parse()?, gid.parse()?, home, shell),
            _ => {
                let uid = name.parse().map_err(|_| anyhow!("the sandbox has no user named {name}"))?;
                Self::new(name, uid, uid, "/", "/bin/sh")
            }
        };
        if let Some(group) = group {
            let number = entry(groups, group).map_or(group, |fields| fields[2]);
            user.gid = number.parse().map_err(|_| anyhow!("the sandbox has no group named {group}"))?;
        }
        let is_member =
            |fields: &Vec<&str>| fields.get(3).is_some_and(|list| list.split(',').any(|member| member == user.name));
        let others = records(groups).filter(is_member).filter_map(|fields| fields[2].parse().ok());
        user.groups = [user.gid].into_iter().chain(others).collect();
        Ok(user)
    }

    fn new(name: &str, uid: u32, gid: u32, home: &str, shell: &str) -> Self {
        Self { name: name.into(), uid, gid, groups: Vec::new(), home: home.into(), shell: shell.into() }
    }
}

fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() > 2)
}

fn entry<'a>(file: &'a str, name_or_number: &str) -> Option<Vec<&'a str>> {
    records(file).find(|fields| fields[0] == name_or_number || fields[2] == name_or_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_go_by_name_or_number() {
        let passwd = "root:x:0:0::/root:/bin/bash\nbroken\nagent:x:1000:1000::/home/agent:/bin/bash\n";
        let find = |wanted| User::find_in(wanted, passwd, "sudo:x:27:a,agent\nstaff:x:50:\n");
        assert_eq!(find("agent").unwrap().groups, [1000, 27]);
        assert_eq!(find("0").unwrap().home, "/root");
        assert_eq!(find("agent:staff").unwrap().gid, 50);
        assert_eq!(find("7:8").unwrap().groups, [8]);
        assert!(find("nobody").is_err() && find("agent:none").is_err());
    }
}
