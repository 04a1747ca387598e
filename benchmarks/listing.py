"""Prints results for tuning: every work, the best tiles, and where a step's time goes."""

from benchmarks.results import Record, by_work

_BEST_VARIANTS = 3


def show(records: list[Record]) -> None:
    works = by_work(records)
    others = works.pop("machine", {}) | works.pop("host", {}) | works.pop("commands", {})
    for side, figures in others.items():
        print(side, *(f"{name}={value}" for name, value in list(figures.items())[2:]))
    for work, sides in works.items():
        times = [
            f"{side} {figures['us']:.1f}" for side, figures in sides.items() if "us" in figures
        ]
        if "anodize" in sides and "mlx" in sides:
            times.insert(0, f"{sides['mlx']['us'] / sides['anodize']['us']:.2f}x")
        if times:
            print(work, *times)
        ours = [r for r in records if r["work"] == work and r["side"] == "anodize"]
        _show_variants([record for record in ours if "failure" not in record])
    for record in records:
        if "failure" in record:
            print("FAILED", record["work"], record["side"], record.get("variant", ""))
            print("  ", record["failure"][-300:].strip())


def _show_variants(records: list[Record]) -> None:
    whole = sorted((r for r in records if "us" in r and not r["omitted"]), key=lambda r: r["us"])
    for record in whole[:_BEST_VARIANTS]:
        if len(whole) > 1:
            settings = record.get("tile") or record["variant"]
            print(f"  {record['us']:.2f} {settings}{'' if record['variant'] else ' (default)'}")
        for part in records:
            if part.get("omitted") and part["variant"] == record["variant"]:
                count = record["dispatches"] - part["dispatches"]
                cost = record["us"] - part["us"]
                print(f"    {cost:.0f} = {count} x {cost / max(count, 1):.1f} {part['omitted']}")
