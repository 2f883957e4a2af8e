# shellcheck shell=bash
# Sourced by the project's scripts: where the cache is, and how packages get into it.
#
# Programs that only the tests need are unpacked under the cache, never installed. No maintainer
# script runs, so no service (opensm, srp_daemon, prometheus...) is started or enabled on the host.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/srpd
unpacked=$cache/unpacked
mkdir -p "$cache/bin" "$unpacked/usr"
PATH=$cache/bin:$PATH:/usr/sbin:/sbin

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# missing PACKAGE... prints those that the host has not installed.
missing() {
	command -v dpkg-query >/dev/null || die "this script needs Debian or Ubuntu"
	comm -23 <(printf '%s\n' "$@" | sort -u) \
		<(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null | sed -n 's/^installed //p' | sort -u)
}

# need_compiler installs what building srpd needs. None of it has a service.
need_compiler() {
	command -v go >/dev/null || die "Go is not on PATH; see https://go.dev/doc/install"
	local absent
	mapfile -t absent < <(missing gcc libc6-dev libibverbs-dev librdmacm-dev libibumad-dev)
	((${#absent[@]})) || return 0
	echo "Installing ${absent[*]}" >&2
	# A broken third-party source fails the update but not the install.
	as_root apt-get update -qq >&2 || true
	as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
		apt-get install -qq -y --no-install-recommends "${absent[@]}" </dev/null >/dev/null
}

# need_go_tool NAME MODULE@VERSION builds a tool into the cache, outside go.mod.
need_go_tool() {
	go version -m "$cache/bin/$1" 2>/dev/null | awk -v want="${2#*@}" '$1 == "mod" && $3 == want { found = 1 } END { exit !found }' && return
	echo "Building $2" >&2
	GOBIN=$cache/bin go install "$2"
}

need_nfpm() { need_go_tool nfpm github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0; }

# private_apt NAME [APT OPTION...] sets $apt to options for a state directory of our own, and
# updates its lists if they are older than an hour. It needs no privilege.
private_apt() {
	local dir=$cache/apt/$1
	shift
	mkdir -p "$dir"/{lists,archives}/partial
	apt=(-o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir" -o Debug::NoLocking=1
		-o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none -o Acquire::Retries=3 "$@")
	[[ -n $(find "$dir" -maxdepth 1 -name updated -mmin -60) ]] && return
	# The host's hooks refresh system-wide caches, which is not our business.
	printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$dir/no-hooks.conf"
	apt-get -c "$dir/no-hooks.conf" "${apt[@]}" update -qq >&2 || true
	touch "$dir/updated"
}

# suite_apt NAME SUITE... is private_apt for Debian's suites, whatever the host runs.
suite_apt() {
	unpack debian-archive-keyring
	local keyring=/usr/share/keyrings/debian-archive-keyring.gpg list=$cache/$1.list
	[[ -e $keyring ]] || keyring=$unpacked$keyring
	printf "deb [arch=amd64 signed-by=$keyring] http://deb.debian.org/%s main\n" "${@:2}" >"$list"
	private_apt "$1" -o "Dir::Etc::SourceList=$list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::Status=/dev/null
}

# kernel_apt SERIES is private_apt for the suite that has a kernel.
kernel_apt() {
	if [[ $1 == latest ]]; then
		suite_apt backports 'debian trixie-backports'
	elif grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
		private_apt host
	else
		suite_apt bookworm 'debian bookworm' 'debian-security bookworm-security'
	fi
}

# unpack PACKAGE... puts those that the host lacks, with the dependencies it lacks, in $unpacked.
unpack() (
	exec 8>"$cache/unpack.lock"
	flock 8
	touch "$cache/unpacked.list"
	mapfile -t wanted < <(missing "$@" | grep -vxFf "$cache/unpacked.list")
	((${#wanted[@]})) || exit 0
	echo "Unpacking ${wanted[*]} into $unpacked" >&2
	private_apt host
	plan=$(apt-get "${apt[@]}" install --simulate --no-install-recommends "${wanted[@]}") || die "apt cannot supply ${wanted[*]}"
	mapfile -t all < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	cd "$work" || exit
	apt-get "${apt[@]}" download -qq "${all[@]}" >&2 || die "cannot download ${wanted[*]}"
	printf '%s\n' ./*.deb | xargs -P "$(nproc)" -I{} dpkg-deb -x {} {}.root
	for root in ./*.root; do
		# As a layer of the guest's root, a real /lib would hide the host's link to /usr/lib.
		for dir in bin sbin lib lib64; do
			[[ -d $root/$dir && ! -L $root/$dir ]] && cp -a --remove-destination "$root/$dir" "$unpacked/usr/"
		done
		for dir in usr etc; do
			[[ -d $root/$dir ]] && cp -a --remove-destination "$root/$dir" "$unpacked/"
		done
	done
	# Links such as depmod -> /bin/kmod must lead to the unpacked file.
	find "$unpacked" -type l -lname '/*' -printf '%l %p\n' | while read -r to link; do
		to=$unpacked/usr${to#/usr}
		if [[ -e $to ]]; then ln -snfr "$to" "$link"; fi
	done
	printf '%s\n' "${wanted[@]}" >>"$cache/unpacked.list"
)

# with_unpacked COMMAND... runs a command on the host with the unpacked programs within reach.
with_unpacked() {
	local lib=$unpacked/usr/lib/x86_64-linux-gnu
	PATH=$PATH:$unpacked/usr/bin:$unpacked/usr/sbin LD_LIBRARY_PATH=$lib:$lib/ceph${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$@"
}
