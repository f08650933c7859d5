//! Accounts, read from the guest's own files: a static program has no name service.

use std::{fs, io};

use rustix::{
    process::{Gid, Uid},
    thread,
};
use space_protocol::message::Failure;

use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct User {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
    pub(crate) groups: Vec<Gid>,
    pub(crate) home: String,
}

impl User {
    /// Resolves `user[:group]` as a container runtime does. The default is root, who needs no file.
    pub(crate) fn resolve(spec: Option<&str>) -> Result<Self> {
        let Some(spec) = spec.filter(|spec| !spec.is_empty()) else {
            return Ok(Self {
                uid: Uid::ROOT,
                gid: Gid::ROOT,
                groups: vec![],
                home: "/root".into(),
            });
        };
        // A FIFO in their place would block the daemon.
        let read = |path| match fs::metadata(path).is_ok_and(|metadata| metadata.is_file()) {
            true => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned(),
            false => String::new(),
        };
        Self::find(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn find(spec: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user, group) = spec.split_once(':').map_or((spec, None), |(u, g)| (u, Some(g)));
        let unknown = |what, name, file| {
            Failure::new(libc::ENOENT, format!("the {what} {name:?} is not in {file}"))
        };
        let account = records(passwd, 6).find(|fields| fields[0] == user || fields[2] == user);
        let uid = number(account.as_ref().map_or(user, |fields| fields[2]))
            .or((user == "root").then_some(0))
            .ok_or_else(|| unknown("user", user, "/etc/passwd"))?;
        let gid = match group {
            None => account.as_ref().and_then(|fields| number(fields[3])).unwrap_or(0),
            Some(group) => number(group)
                .or_else(|| number(records(groups, 3).find(|fields| fields[0] == group)?[2]))
                .ok_or_else(|| unknown("group", group, "/etc/group"))?,
        };
        let name = account.as_ref().filter(|_| group.is_none()).map(|fields| fields[0]);
        let memberships = records(groups, 4)
            .filter(|fields| fields[3].split(',').any(|member| Some(member) == name))
            .filter_map(|fields| number(fields[2]).filter(|other| *other != gid));
        Ok(Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: std::iter::once(gid).chain(memberships).map(Gid::from_raw).collect(),
            home: account.map_or(if uid == 0 { "/root" } else { "/" }, |fields| fields[5]).into(),
        })
    }

    pub(crate) fn ids(&self) -> (u32, u32) {
        (self.uid.as_raw(), self.gid.as_raw())
    }

    /// Makes the calling thread this user, for good. It allocates nothing, so it can follow a fork.
    pub(crate) fn assume(&self) -> io::Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        Ok(thread::set_thread_res_uid(self.uid, self.uid, self.uid)?)
    }

    /// The same for what the thread makes, while it keeps all of root's rights.
    pub(crate) fn assume_with_privileges(&self) -> io::Result<()> {
        let rights = thread::capabilities(None)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        thread::set_thread_res_uid(Uid::ROOT, self.uid, Uid::ROOT)?;
        Ok(thread::set_capabilities(None, rights)?)
    }
}

fn records(file: &str, least: usize) -> impl Iterator<Item = Vec<&str>> {
    let split = file.lines().map(|line| line.split(':').collect::<Vec<_>>());
    split.filter(move |fields| fields.len() >= least)
}

/// To the kernel, the largest id means "leave it as it is".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\r\n\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        let user = User::find(spec, passwd, "users:x:100:\nsudo:x:27:other,app\r\n")?;
        assert_eq!(user.gid, user.groups[0]);
        Ok((user.uid.as_raw(), user.groups.iter().map(|gid| gid.as_raw()).collect(), user.home))
    }

    #[test]
    fn users_resolve_as_in_a_container() {
        assert_eq!(find("app").unwrap(), (1000, vec![100, 27], "/home/app".into()));
        assert_eq!(find("1000").unwrap(), find("app").unwrap());
        assert_eq!(find("app:sudo").unwrap(), (1000, vec![27], "/home/app".into()));
        assert_eq!(find("4242:7").unwrap(), (4242, vec![7], "/".into()));
        assert_eq!(find("bob").unwrap_err().message, "the user \"bob\" is not in /etc/passwd");
        assert!(find("app:wheel").unwrap_err().message.starts_with("the group \"wheel\""));
        assert!(find("4294967295").unwrap_err().message.starts_with("the user \"4294967295\""));
    }
}
