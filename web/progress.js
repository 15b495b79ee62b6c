// The run that is under way: its stage, its memory against the plan, and the time left.
import { element, note, sizeText, timeText } from './dom.js'
import { deviceName, stageName } from './timeline.js'

export function progress({ stage, steps }, plan, machine) {
  if (!stage) return element('strong', {}, 'Running…')
  const own = steps?.node === stage.node_id ? steps : null
  const left = secondsLeft(stage, own, plan)
  const memory = ([device, planned]) =>
    note(`${deviceName(device, machine)}: ${sizeText(stage.measured_mb[device] ?? 0)} of ${sizeText(planned)} planned`)
  return [
    element(
      'strong',
      {},
      `Running: ${stageName(stage)}`,
      own && `, step ${own.value} of ${own.max}`,
      left != null && `, about ${timeText(left)} left`
    ),
    own && element('progress', { value: own.value, max: own.max }),
    Object.entries(stage.planned_mb).map(memory)
  ]
}

/** This stage by its steps so far, or else by the plan. Later ones by the plan, as far as it has a time. */
function secondsLeft(stage, steps, plan) {
  const stages = plan?.stages ?? []
  const index = stages.findLastIndex((each) => each.node_id === stage.node_id && each.kind === stage.kind)
  const planned = stages[index]?.seconds
  const byPlan = planned > stage.seconds ? planned - stage.seconds : null
  const own = steps?.secondsEach ? steps.secondsEach * (steps.max - steps.value) : byPlan
  const later = index < 0 ? [] : stages.slice(index + 1)
  return own == null ? null : later.reduce((sum, each) => sum + (each.seconds ?? 0), own)
}
