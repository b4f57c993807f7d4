# shellcheck shell=bash
# Follows a Dockerfile without Docker. Source it after roots.sh.
: "${work:?}"

# build_image DOCKERFILE CONTEXT leaves the last stage in the root named root-image. A bare root
# stands in for Debian's image, and only the forms that the example uses are known.
build_image() {
    local keyword rest words stage source from
    # Without -r, read joins the lines that end in a backslash.
    # shellcheck disable=SC2162
    while read -u 3 keyword rest; do
        read -ra words <<<"$rest"
        case $keyword in
        FROM)
            [[ ${words[0]} == "debian:$SUITE-slim" ]] || die "no root stands in for ${words[0]}"
            stage=root-image${words[2]:+-${words[2]}}
            fresh_root "$stage"
            ;;
        RUN) in_root "$stage" sh -c "$rest" ;;
        COPY)
            from=$2
            if [[ ${words[0]} == --from=* ]]; then
                from=$work/root-image-${words[0]#*=} words=("${words[@]:1}")
            fi
            for source in "${words[@]:0:${#words[@]}-1}"; do
                cp -a "$from/$source" "$work/$stage/${words[-1]}"
            done
            ;;
        USER | CMD | '#' | '') ;;
        *) die "$1 has the unknown instruction $keyword" ;;
        esac
    done 3<"$1"
}
